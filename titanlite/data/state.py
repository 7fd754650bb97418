"""Decides what a saved data position still means after the config or the data has changed.

A position is JSON. Its `samples` counts the sequences given since the mixture last changed. Each
source has these fields:
- `start`: the number of sequences that it had given by then.
- `lanes` and `places`: for a stream, its number of lanes, and where this rank's lanes are.
- `fingerprint`, `storage` and `ids`: digests of its exact content, of how that is stored, and of
  its ids whatever the storage. They tell whether the data is still the same.
- `order`: the key of its shuffle. Format 1 had only the fingerprint, which was also that key.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from titanlite.data.order import Mixture
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger

FORMAT = 2
State = dict[str, Any]


def merge_states(states: Sequence[State]) -> State:
    """Make one position, which serves any number of ranks, from the positions of all ranks."""

    def shared(state: State) -> object:
        return state["samples"], [source["fingerprint"] for source in state["sources"]]

    merged = copy.deepcopy(states[0])
    for state in states[1:]:
        if shared(state) != shared(merged):
            raise RunError(
                "The ranks differ in their data or their place in it. Give every node the same "
                "files."
            )
        for into, source in zip(merged["sources"], state["sources"], strict=True):
            into["places"] |= copy.deepcopy(source["places"])
    return merged


def resume(saved: State, fresh: State, global_batch_size: int, allow_changes: bool) -> State:
    """Return where to go on from. `fresh` is this config's position before its first batch."""
    saved, state = _upgraded(saved), copy.deepcopy(fresh)
    changes = list(_changes(saved, fresh, global_batch_size))
    if not changes:
        for old, source in zip(saved["sources"], state["sources"], strict=True):
            _take_place(source, old, old["start"])
        return state | {"samples": saved["samples"]}
    if not allow_changes:
        raise ConfigError(
            f"The data cannot go on as the checkpoint left it: {'; '.join(changes)}. Undo that, or "
            "go on regardless with --data.allow_changes."
        )
    given = Mixture([source["weight"] for source in saved["sources"]]).counts(saved["samples"])
    unclaimed, outcomes = list(zip(saved["sources"], given, strict=True)), []
    same_order = all(saved[key] == fresh[key] for key in ("debug.seed", "data.shuffle"))
    for source in state["sources"]:
        old, count = next((pair for pair in unclaimed if _same_data(pair[0], source)), (None, 0))
        if old is None or (old["lanes"] and (global_batch_size % old["lanes"] or not same_order)):
            outcomes.append(f"{source['name']} starts from its beginning")
            continue
        unclaimed.remove((old, count))
        tokens = (old["start"] + count) * saved["training.seq_len"]
        _take_place(source, old, -(-tokens // fresh["training.seq_len"]))
        outcomes.append(f"{source['name']} goes on after {tokens:,} tokens")
    logger.warning("Since the checkpoint, %s. So %s.", "; ".join(changes), ", and ".join(outcomes))
    return state


def _upgraded(saved: State) -> State:
    if saved.get("format") not in (1, FORMAT):
        raise ConfigError(
            f"The saved data position has format {saved.get('format')}, and this titanlite reads "
            f"up to {FORMAT}. Upgrade titanlite."
        )
    saved = copy.deepcopy(saved)
    for source in saved["sources"]:
        if saved["format"] == 1:
            source |= {"order": source["fingerprint"], "ids": source["fingerprint"], "storage": ""}
        if len(source["places"]) != source["lanes"]:
            raise ConfigError(
                f"The saved position lacks lanes of {source['name']}. Merge the states of all "
                "ranks."
            )
    return saved


def _same_data(old: State, new: State) -> bool:
    """Compare exactly if that can be done, and by a sample if the data was converted or moved."""
    if old["fingerprint"] == new["fingerprint"]:
        return True
    return old["storage"] != new["storage"] and old["ids"] == new["ids"]


def _take_place(source: State, old: State, start: int) -> None:
    if old["fingerprint"] != source["fingerprint"]:
        logger.info(
            "%s is stored otherwise than at the checkpoint. It has as many ids, and those that "
            "were compared are the same, so it is taken for the same data.",
            source["name"],
        )
    source |= {key: old[key] for key in ("order", "lanes", "places")} | {"start": start}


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
        if not _same_data(old, new):
            was = "" if old["name"] == new["name"] else f" from {old['name']}"
            yield (
                f"the data in {new['name']} changed{was} (its files, split, text column, "
                "validation.fraction, or for conversations data.chat_template)"
            )
        if old["weight"] != new["weight"]:
            yield f"the weight of {new['name']} was {old['weight']} and is {new['weight']}"
        if old["lanes"] and global_batch_size % old["lanes"]:
            yield (
                f"the global batch of {global_batch_size} is no multiple of the {old['lanes']} "
                f"lanes of {old['name']}"
            )
