"""Checks that a checkpoint's tensors are the ones that this run has, before any is loaded.

Nothing starts afresh and nothing is left behind unless the user asked for it. The functions here
work on the names of the whole model, so that every rank comes to the same answer.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from titanlite.errors import ConfigError, did_you_mean

Sizes = Mapping[str, Sequence[int]]
FRESH = "checkpoint.initial_load_fresh"


def listed(names: Iterable[str], most: int = 6) -> str:
    """Return some names for a message, and the number of the rest."""
    names = sorted(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def fresh_weights(
    wanted: Collection[str], held: Collection[str], patterns: Sequence[str], source: str
) -> set[str]:
    """Return the weights that a warm start initializes, given those that its source holds."""
    fresh: set[str] = set()
    problems = []
    for pattern in patterns:
        matched = {name for name in wanted if fnmatchcase(name, pattern)}
        fresh |= matched
        if not matched:
            problems.append(
                f'{FRESH} has "{pattern}", which matches no weight of the model.'
                f"{did_you_mean(pattern, wanted)} A pattern covers a whole name, as "
                "layers.*.gate.weight does."
            )
        elif trained := matched.intersection(held):
            problems.append(
                f'{FRESH} has "{pattern}", which would discard the {listed(trained)} of {source}. '
                "Narrow it to the new weights."
            )
    if missing := set(wanted).difference(held, fresh):
        problems.append(
            f"{source} has no {listed(missing)}. To start new weights from their initial values, "
            f"name them in {FRESH}."
        )
    if unused := set(held).difference(wanted):
        problems.append(
            f"{source} has {listed(unused)}, which this model would not use. Use the model.block "
            "and model.converters that it was trained with."
        )
    if problems:
        raise ConfigError(*problems)
    return fresh


def check_same_weights(wanted: Collection[str], held: Collection[str], source: str) -> None:
    """Refuse to resume if the model's code has gained or lost a weight since the checkpoint."""
    differences = []
    if missing := set(wanted).difference(held):
        differences.append(f"it has no {listed(missing)}")
    if unused := set(held).difference(wanted):
        differences.append(f"it has {listed(unused)}, which this model would not use")
    if differences:
        raise ConfigError(
            f"{source} holds another model: {', and '.join(differences)}. Undo the change to the "
            f"model's code. To add weights, start a new run with checkpoint.initial_load_path and "
            f"{FRESH}."
        )


def newly_frozen(wanted: Sizes, held: Sizes, weights: Collection[str], source: str) -> set[str]:
    """Return the weights that have optimizer state in the checkpoint and none in this run.

    Any other difference is refused. State cannot begin for only some weights, because AdamW's bias
    correction counts the updates of the whole run, and would size their first ones wrongly.
    """
    trained = {_owner(key, weights) for key in wanted}
    frozen = {_owner(key, weights) for key in held} - trained - {None}
    differences = []
    if missing := wanted.keys() - held.keys():
        differences.append(f"has no {listed(missing)}")
    if unused := [key for key in held.keys() - wanted.keys() if _owner(key, weights) not in frozen]:
        differences.append(f"has {listed(unused)}, which this optimizer would not use")
    # Format 1 stores a scalar with no dimension, where a model now has one.
    shared = wanted.keys() & held.keys()
    if resized := [key for key in shared if (wanted[key] or (1,)) != (held[key] or (1,))]:
        differences.append(f"has another size for {listed(resized)}")
    if differences:
        raise ConfigError(
            f"The optimizer state in {source} {', and '.join(differences)}. A weight has been "
            "added or thawed, or the optimizer has changed. Undo that, or start the whole "
            "optimizer afresh with --checkpoint.exclude_from_loading optimizer."
        )
    return {name for name in frozen if name}


def _owner(key: str, weights: Collection[str]) -> str | None:
    """Return the weight that a key such as layers.0.norm.weight.exp_avg belongs to, if any."""
    while key := key.rpartition(".")[0]:
        if key in weights:
            return key
    return None
