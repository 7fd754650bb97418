"""`titanlite evaluate`: a model's loss and perplexity on validation.dataset, in one process or under torchrun."""

import math
from typing import Any

from titanlite.cli import MODEL_HELP, command_parser
from titanlite.config import Config, load_config
from titanlite.errors import ConfigError
from titanlite.shims.noise import silence_libraries

_LENGTHS = ("training.seq_len", "training.local_batch_size", "validation.seq_len", "validation.local_batch_size")
_PLACES = ("training.dataset", "training.dataset_path", "data.sources")
_PLACES_TO_SCORE = ("validation.dataset", "validation.dataset_path")


def main(argv: list[str]) -> None:
    parser = command_parser("evaluate")
    parser.usage = "%(prog)s MODEL [--validation.dataset DATA] [--job.config_file FILE] [--section.key VALUE ...]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.parse_known_args(argv)
    if argv[0].startswith("-"):
        raise ConfigError("The model comes first: titanlite evaluate MODEL --validation.dataset DATA.")
    name, *flags = argv
    config = load_config([*flags, f"--checkpoint.initial_load_path={name}"], default_file=None)
    silence_libraries()

    from titanlite.checkpoint.pretrained import open_pretrained
    from titanlite.evaluation import evaluate
    from titanlite.parallel.world import disconnect

    model = open_pretrained(name)
    if model.config and not config.job.config_file:
        config = _inherit(config, model.config)
    if score := evaluate(config, model):
        loss, tokens = score
        print(f"loss: {loss:.6f}  perplexity: {math.inf if loss > 700 else math.exp(loss):.4f}  tokens: {tokens}")
    disconnect()


def _inherit(config: Config, run: Config) -> Config:
    """A checkpoint is scored as its run validated it, except where a flag says otherwise."""

    def flat(table: dict[str, Any]) -> dict[str, Any]:
        return {f"{section}.{key}": value for section, keys in table.items() for key, value in keys.items()}

    given, kept = (
        flat(config.model_dump(exclude_unset=True)),
        [*_LENGTHS, "model.document_masking", "data.separator_id"],
    )
    if not given.keys() & {*_PLACES, *_PLACES_TO_SCORE}:
        kept += [*_PLACES, "data.", "validation."]
    if "training.seq_len" in given:
        given.setdefault("validation.seq_len", None)
    return config.replace(
        {key: each for key, each in flat(run.model_dump()).items() if key.startswith(tuple(kept))} | given
    )
