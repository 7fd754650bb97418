"""`titanlite evaluate` prints a model's loss and its scores, in one process or under torchrun."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from titanlite.cli import MODEL_HELP, command_parser
from titanlite.config import Config, load_config
from titanlite.errors import ConfigError

_PLACES = ("training.dataset", "training.dataset_path", "data.sources")
_HELD_OUT = ("validation.dataset", "validation.dataset_path")
_NAMED = ("validation.sets", "validation.tasks")


def main(argv: list[str]) -> None:
    parser = command_parser("evaluate")
    parser.usage = (
        "%(prog)s MODEL [--validation.dataset DATA] [--validation.tasks TASK ...] [--json] "
        "[--job.config_file FILE] [--section.key VALUE ...]"
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--json", action="store_true", help="print one object, with the keys of metrics.jsonl"
    )
    as_json = parser.parse_known_args(argv)[0].json
    name, *flags = (word for word in argv if word != "--json")
    if name.startswith("-"):
        raise ConfigError(
            "The model comes first: titanlite evaluate MODEL --validation.dataset DATA."
        )
    config = load_config([*flags, f"--checkpoint.initial_load_path={name}"], default_file=None)

    from titanlite.evaluation.scoring import score_model
    from titanlite.huggingface.pretrained import open_pretrained
    from titanlite.metrics.reporter import named_scores
    from titanlite.parallel.world import disconnect

    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        model = open_pretrained(name, fetch=True)
        # Naming tasks does not also ask for the loss on a default dataset.
        only_tasks = bool(config.validation.tasks) and not config.job.config_file
        config = _with_data(config, flags, model.config, name)
        scores = score_model(config, model, only_tasks=only_tasks and not _holds_out(config))
        disconnect()
    if scores is None:
        return
    metrics = scores.metrics
    if as_json:  # JSON has no NaN
        return print(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}))
    if "val_loss" in metrics:
        loss, perplexity = metrics["val_loss"], metrics["val_perplexity"]
        print(f"loss: {loss:.6f}  perplexity: {perplexity:.4f}  tokens: {scores.tokens}")
    for fields in named_scores(metrics):
        print(*fields, sep="  ")


def _with_data(config: Config, flags: list[str], run: Config | None, name: str) -> Config:
    """Settle what is scored: what the flags name, or else what a checkpoint's `run` scored."""
    from titanlite.evaluation.task_files import is_yaml_file

    given = config.flat(exclude_unset=True)
    if run and not config.job.config_file:
        config = config.replace(_inherited(run, given) | given)
        own = list(filter(is_yaml_file, config.validation.tasks))
        if own and "validation.tasks" not in given:
            raise ConfigError(
                f"{name} was validated on {own[0]}, and a task's YAML file can run code. If you "
                "trust it, name it again in --validation.tasks. To score the run's other data "
                "and no task, pass --validation.tasks ''."
            )
    if any(flag.startswith("--training.dataset") for flag in flags) and not _holds_out(config):
        # That flag can only mean the data to score.
        place = config.training.dataset_path or config.training.dataset
        config = config.replace({"validation.dataset": "c4_validation" if place == "c4" else place})
    return config


def _holds_out(config: Config) -> bool:
    validation = config.validation
    return any((validation.dataset, validation.dataset_path, validation.fraction, validation.split))


def _inherited(run: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Return the keys by which a checkpoint's run validated it, apart from those `given`."""
    kept = [
        "training.seq_len",
        "training.local_batch_size",
        "model.document_masking",
        "data.separator_id",
        "data.token_dtype",
    ]
    if not given.keys() & {*_PLACES, *_HELD_OUT}:
        kept += [*_PLACES, "data."]
        if any(map(given.get, _NAMED)):  # that asks for those alone, and with no limit
            kept += ["validation.seq_len", "validation.local_batch_size"]
        else:
            kept += ["validation."]
    # These would outrank the same keys of [training] among the flags.
    outranking = {key.replace("training.", "validation.") for key in given}
    # The checkpoint may be somebody else's, so it has no say in where this command writes. It has
    # its own copy of the chat template, whose file may be gone.
    left_out = outranking | {"data.cache_folder", "data.chat_template"}
    return {k: v for k, v in run.flat().items() if k.startswith(tuple(kept)) and k not in left_out}


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Divert whatever is printed within the block, by NCCL and gloo as well as by Python."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
