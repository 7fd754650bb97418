"""A saved data position, and what it still means after the config or the data has changed.

A state is JSON. `samples` counts the sequences given since the mixture last changed. Each source has a `start`, the
number it had given by then, or if it is streamed a lane count and the `places` of the lanes that this rank runs.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from titanlite.data.order import Mixture
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger

FORMAT = 1
State = dict[str, Any]


def merge_states(states: Sequence[State]) -> State:
    """One state for any number of ranks, from the states of all ranks."""

    def shared(state: State) -> object:
        return state["samples"], [source["fingerprint"] for source in state["sources"]]

    merged = copy.deepcopy(states[0])
    for state in states[1:]:
        if shared(state) != shared(merged):
            raise RunError(
                "The ranks differ in their data or their place in it. Give every node the same files."
            )
        for into, source in zip(merged["sources"], state["sources"], strict=True):
            into["places"] |= copy.deepcopy(source["places"])
    return merged


def resume(saved: State, fresh: State, global_batch_size: int, allow_changes: bool) -> State:
    """Where to go on from. `fresh` is the state that this config has before its first batch."""
    if saved.get("format") != FORMAT:
        raise ConfigError(
            f"The saved data position has format {saved.get('format')}, not {FORMAT}. Upgrade titanlite."
        )
    for source in saved["sources"]:
        if len(source["places"]) != source["lanes"]:
            raise ConfigError(
                f"The saved position lacks lanes of {source['name']}. Merge the states of all ranks."
            )
    changes = list(_changes(saved, fresh, global_batch_size))
    if not changes:
        return copy.deepcopy(saved)
    if not allow_changes:
        raise ConfigError(
            f"The data cannot go on as the checkpoint left it: {'; '.join(changes)}. Undo that, or go on regardless "
            "with --data.allow_changes."
        )
    state, outcomes = copy.deepcopy(fresh), []
    given = Mixture([source["weight"] for source in saved["sources"]]).counts(saved["samples"])
    unclaimed = list(zip(saved["sources"], given, strict=True))
    for source in state["sources"]:
        old, count = next(
            (pair for pair in unclaimed if pair[0]["fingerprint"] == source["fingerprint"]),
            (None, 0),
        )
        same_order = (
            saved["debug.seed"] == fresh["debug.seed"]
            and saved["data.shuffle"] == fresh["data.shuffle"]
        )
        if old is None or (old["lanes"] and (global_batch_size % old["lanes"] or not same_order)):
            outcomes.append(f"{source['name']} starts from its beginning")
            continue
        unclaimed.remove((old, count))
        tokens = (old["start"] + count) * saved["training.seq_len"]
        source |= {
            "start": -(-tokens // fresh["training.seq_len"]),
            "lanes": old["lanes"],
            "places": old["places"],
        }
        outcomes.append(f"{source['name']} goes on after {tokens:,} tokens")
    logger.warning("Since the checkpoint, %s. So %s.", "; ".join(changes), ", and ".join(outcomes))
    return state


def _changes(saved: State, fresh: State, global_batch_size: int) -> Iterator[str]:
    for key in ("training.seq_len", "data.shuffle", "debug.seed"):
        if saved[key] != fresh[key] and (key != "debug.seed" or fresh["data.shuffle"]):
            yield f"{key} was {str(saved[key]).lower()} and is {str(fresh[key]).lower()}"
    if saved["tokenizer"] and fresh["tokenizer"] and saved["tokenizer"] != fresh["tokenizer"]:
        yield "the tokenizer (model.tokenizer_path) changed"
        return
    names = [", ".join(source["name"] for source in state["sources"]) for state in (saved, fresh)]
    if len(saved["sources"]) != len(fresh["sources"]):
        yield f"the sources were {names[0]} and are {names[1]}"
        return
    for old, new in zip(saved["sources"], fresh["sources"], strict=True):
        if old["fingerprint"] != new["fingerprint"]:
            was = "" if old["name"] == new["name"] else f" from {old['name']}"
            yield f"the data in {new['name']} changed{was} (its files, text column or validation.fraction)"
        if old["weight"] != new["weight"]:
            yield f"the weight of {new['name']} was {old['weight']} and is {new['weight']}"
        if old["lanes"] and global_batch_size % old["lanes"]:
            yield f"the global batch of {global_batch_size} is no multiple of the {old['lanes']} lanes of {old['name']}"
