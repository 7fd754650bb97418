"""Turns rows of token ids into what the model trains on: inputs, labels and positions.

Which tokens carry a loss, and where a document begins, are properties of the data. They are
settled here, on the host, so the training step needs to know nothing about them.
"""

from typing import NamedTuple

import numpy as np

from titanlite.config.shapes import IGNORE


class Batch(NamedTuple):
    """One rank's sequences. Each field is an int64 array of [sequences, seq_len]."""

    inputs: np.ndarray
    labels: np.ndarray  # the id to predict, or IGNORE where a token carries no loss
    positions: np.ndarray  # a token's distance from the start of its sequence or document


def make_batch(
    rows: np.ndarray, separator: int | None = None, *, ends: np.ndarray | None = None
) -> Batch:
    """Shift rows of seq_len + 1 ids into a batch. An id of -1 is padding.

    A document ends at each `separator`, or else wherever `ends`, of the rows' shape, is true. Each
    is then trained as if it stood alone: positions restart after its last token, which carries no
    loss, since nothing in a document predicts the next one.
    """
    inputs, labels = np.maximum(rows[:, :-1], 0), rows[:, 1:]
    positions = np.tile(np.arange(inputs.shape[1]), (len(rows), 1))
    if separator is not None:
        ends = rows == separator
    if ends is not None:
        starts = np.where(np.roll(ends[:, :-1], 1, axis=1), positions, 0)
        positions -= np.maximum.accumulate(starts, axis=1)
        labels = np.where(ends[:, :-1], IGNORE, labels)
    return Batch(inputs, labels, positions)
