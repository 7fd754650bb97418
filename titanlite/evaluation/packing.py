"""Arranges the texts of tasks into forward passes, so that a shared beginning is computed once.

An item's choices follow one context, and the items of a few-shot task follow the same examples. So
a row holds a tree of texts. It has each token once, in depth-first order, and a token attends to
its ancestors only. Rows of similar length then share a pass, which leaves little padding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Each token of a row attends to all of the row, masked or not. So a text joins a row only if it
# adds no more than this many such pairs for each token that it shares.
PAIRS_FOR_A_TOKEN = 1024
WIDEST_TREE = 8192  # a tree needs a mask, which grows with the square of its row


class Query(NamedTuple):
    """Asks for the log-probability of the last `scored` of these ids, given those before."""

    ids: np.ndarray
    scored: int


class Pass(NamedTuple):
    """What one forward pass computes. The first three fields are [rows, width]."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray  # the tokens after a token and before this place are its descendants
    branches: bool  # if not, plain causal attention is right
    places: np.ndarray  # of each token whose prediction is needed, counted through all rows
    labels: np.ndarray  # the id that is looked up in each of those predictions
    terms: np.ndarray  # [2, n]: a query's number, and an index into `places` that counts for it


class _Row:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.path: list[int] = []  # the places of the last text's tokens
        self.branches = False
        self.scored: list[tuple[int, list[int], np.ndarray]] = []  # a query, places and labels

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, number: int, query: Query, shared: int) -> None:
        """Add a text whose first `shared` tokens are those of the last one."""
        new = query.ids[shared:-1].tolist()  # the last id is predicted, and predicts nothing
        self.branches |= shared < len(self.path)
        for place in self.path[shared:]:
            self.ends[place] = len(self)
        self.path[shared:] = range(len(self), len(self) + len(new))
        self.ids += new
        self.positions += range(shared, shared + len(new))
        self.ends += [np.iinfo(np.int32).max] * len(new)
        self.scored.append((number, self.path[-query.scored :], query.ids[-query.scored :]))


def pack(queries: Sequence[Query], tokens: int, *, trees: bool) -> list[Pass]:
    """Return passes of up to so many tokens, or of one longer row, with the longest rows first.

    Without `trees`, texts share a row only if one is the beginning of the other.
    """
    rows = sorted(_rows(queries, WIDEST_TREE if trees else 0), key=len, reverse=True)
    passes, start = [], 0
    while start < len(rows):
        count = max(1, tokens // len(rows[start]))
        passes.append(_stacked(rows[start : start + count]))
        start += count
    return passes


def _rows(queries: Sequence[Query], widest: int) -> Iterator[_Row]:
    # In sorted order, a text shares the most with the one before it.
    inputs = [query.ids[:-1].astype(">u4") for query in queries]
    row, last = _Row(), inputs[0][:0]
    for number in sorted(range(len(inputs)), key=lambda each: inputs[each].tobytes()):
        ids = inputs[number]
        differs = np.flatnonzero(ids[: len(last)] != last[: len(ids)])
        shared = int(differs[0]) if len(differs) else len(last)
        new = len(ids) - shared
        pays = new * len(row) <= shared * PAIRS_FOR_A_TOKEN and len(row) + new <= widest
        if shared < len(last) and not pays:
            yield row
            row, shared = _Row(), 0
        row.add(number, queries[number], shared)
        last = ids
    yield row


def _stacked(rows: list[_Row]) -> Pass:
    """Pad the rows on the right, where no real token looks, and list the predictions to look up."""
    width = len(rows[0])
    ids, positions = np.zeros((2, len(rows), width), np.int32)
    ends = np.full_like(ids, width)
    wanted: list[np.ndarray] = []
    for index, row in enumerate(rows):
        for array, values in ((ids, row.ids), (positions, row.positions), (ends, row.ends)):
            array[index, : len(row)] = values
        for number, places, labels in row.scored:
            numbers = np.full(len(labels), number)
            wanted.append(np.stack([np.add(places, index * width), labels, numbers]))
    table = np.concatenate(wanted, axis=1)
    # Choices that begin alike need the same predictions.
    (places, labels), indices = np.unique(table[:2], axis=1, return_inverse=True)
    terms = np.stack([table[2], indices.flatten()])
    return Pass(ids, positions, ends, any(row.branches for row in rows), places, labels, terms)
