"""`titanlite evaluate` prints a model's loss and perplexity, in one process or under torchrun."""

import math
from typing import Any

from titanlite.cli import MODEL_HELP, command_parser
from titanlite.config import Config, load_config
from titanlite.errors import ConfigError

_PLACES = ("training.dataset", "training.dataset_path", "data.sources")


def main(argv: list[str]) -> None:
    parser = command_parser("evaluate")
    parser.usage = (
        "%(prog)s MODEL [--validation.dataset DATA] [--job.config_file FILE] "
        "[--section.key VALUE ...]"
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.parse_known_args(argv)
    if argv[0].startswith("-"):
        raise ConfigError(
            "The model comes first: titanlite evaluate MODEL --validation.dataset DATA."
        )
    name, *flags = argv
    config = load_config([*flags, f"--checkpoint.initial_load_path={name}"], default_file=None)

    from titanlite.evaluation.scoring import evaluate
    from titanlite.huggingface.pretrained import open_pretrained
    from titanlite.parallel.world import disconnect

    model, given = open_pretrained(name, fetch=True), config.flat(exclude_unset=True)
    if model.config and not config.job.config_file:
        config = config.replace(_inherited(model.config, given) | given)
    held_out = config.validation.dataset or config.validation.fraction or config.validation.split
    if any(flag.startswith("--training.dataset") for flag in flags) and not held_out:
        # That flag can only mean the data to score.
        place = config.training.dataset_path or config.training.dataset
        config = config.replace({"validation.dataset": "c4_validation" if place == "c4" else place})
    if score := evaluate(config, model):
        loss, tokens = score
        perplexity = math.inf if loss > 700 else math.exp(loss)
        print(f"loss: {loss:.6f}  perplexity: {perplexity:.4f}  tokens: {tokens}")
    disconnect()


def _inherited(run: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Return the keys by which a checkpoint's run validated it, apart from those `given`."""
    kept = [
        "training.seq_len",
        "training.local_batch_size",
        "model.document_masking",
        "data.separator_id",
        "data.token_dtype",
    ]
    if not given.keys() & {*_PLACES, "validation.dataset", "validation.dataset_path"}:
        kept += [*_PLACES, "data.", "validation."]
    # These would outrank the same keys of [training] among the flags.
    outranking = {key.replace("training.", "validation.") for key in given}
    # The checkpoint may be somebody else's, so it has no say in where this command writes.
    left_out = outranking | {"data.cache_folder"}
    return {k: v for k, v in run.flat().items() if k.startswith(tuple(kept)) and k not in left_out}
