"""Which conversations share a sequence."""

import numpy as np
import pytest

from titanlite.data.bin_packing import assign

LENGTHS = {
    "short": lambda rng, n: rng.integers(20, 300, n),
    "long-tailed": lambda rng, n: rng.lognormal(6.3, 1, n),
    "uniform": lambda rng, n: rng.integers(20, 4097, n),
    "near half": lambda rng, n: np.where(
        rng.random(n) < 0.7, rng.normal(2048, 100, n), rng.integers(50, 600, n)
    ),
    "near a third": lambda rng, n: rng.integers(1000, 1700, n),  # first fit leaves 10% of it
    "none short": lambda rng, n: rng.integers(800, 2500, n),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_padding_stays_under_two_percent_in_a_sorted_file(kind):
    count = 1000 if kind == "none short" else 10_000  # few of those leave little choice
    lengths = np.sort(LENGTHS[kind](np.random.default_rng(0), count).astype(int))
    lengths = lengths[(lengths >= 2) & (lengths <= 4096)]
    filled = np.bincount(assign(lengths, 4096, scatter=True), lengths)
    assert filled.min() > 0 and filled.max() <= 4096
    assert 1 - filled.mean() / 4096 < 0.02


def test_no_sequence_overflows_and_at_most_one_is_half_empty():
    rng = np.random.default_rng(0)
    for _ in range(300):
        capacity = int(rng.integers(1, 60))
        lengths = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 40))
        sequences = assign(lengths, capacity, scatter=bool(rng.integers(2)))
        filled = np.bincount(sequences, lengths)
        assert filled.min() > 0 and filled.max() <= capacity
        assert (filled <= capacity / 2).sum() <= 1
        assert (np.diff(np.unique(sequences, return_index=True)[1]) > 0).all()


def test_the_packing_is_the_one_that_checkpoints_were_made_with():
    assert assign(np.full(8, 5), 10, scatter=False).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert assign(np.full(8, 5), 10, scatter=True).tolist() == [0, 1, 2, 0, 2, 3, 3, 1]
    lengths = np.arange(1, 21) * 7 % 23 + 2
    stored = [0, 1, 2, 3, 0, 4, 5, 5, 4, 5, 6, 2, 1, 6, 0, 6, 5, 3, 3, 5]
    assert assign(lengths, 40, scatter=True).tolist() == stored
    lengths = np.random.RandomState(0).randint(800, 2500, 300)  # numpy keeps this sequence fixed
    assert assign(lengths, 4096, scatter=True) @ np.arange(300) == 3021621
