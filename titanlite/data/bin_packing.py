"""Chooses which conversations share a sequence, so that little of it is left for padding.

It works on the number of conversations of each length, and uses each combination of lengths that
it finds as often as it can. So the search costs the same for a million conversations as for ten
million, and the order of the files does not matter to it.

Checkpoints depend on these results, as they do on those of order.py.
"""

import numpy as np

Combination = dict[int, int]  # how many conversations a sequence has of each size, by its index


def assign(lengths: np.ndarray, capacity: int, *, scatter: bool) -> np.ndarray:
    """Return the sequence of each conversation. Sequences are numbered by their first conversation.

    Every length is from 1 to `capacity`. Conversations of one length are taken in their order, or
    with `scatter` in a fixed random one, so that neighbours in a file do not stay together.
    """
    sizes, counts = np.unique(lengths, return_counts=True)
    # Neither way is the better one for all lengths.
    plans = (_plan(sizes.astype(np.int64), counts, capacity, way) for way in (True, False))
    plan = min(plans, key=lambda plan: sum(repeats for _, repeats in plan))

    numbers = np.arange(len(lengths), dtype=np.uint64)
    queue = np.lexsort((_scrambled(numbers) if scatter else numbers, lengths))
    heads = np.cumsum(counts) - counts  # where each size's unplaced conversations begin in it
    sequence, made = np.empty(len(lengths), np.int64), 0
    for combination, repeats in plan:
        for size, copies in combination.items():
            taken = queue[heads[size] : heads[size] + repeats * copies]
            sequence[taken] = made + np.arange(len(taken)) // copies
            heads[size] += len(taken)
        made += repeats
    firsts = np.unique(sequence, return_index=True)[1]
    return np.argsort(np.argsort(firsts))[sequence]


def _plan(
    sizes: np.ndarray, counts: np.ndarray, capacity: int, end_in_pairs: bool
) -> list[tuple[Combination, int]]:
    """Return combinations that use up the counts, each with the number of its sequences."""
    plan, counts = [], counts.copy()
    while counts.any():
        combination = _fill_one(sizes, counts.copy(), capacity, end_in_pairs)
        repeats = min(counts[size] // copies for size, copies in combination.items())
        for size, copies in combination.items():
            counts[size] -= repeats * copies
        plan.append((combination, repeats))
    return plan


def _fill_one(sizes: np.ndarray, counts: np.ndarray, room: int, end_in_pairs: bool) -> Combination:
    """Fill one sequence, with the longest conversations that fit: first fit decreasing.

    That leaves gaps where there are no short conversations. With `end_in_pairs` the last two are
    chosen together, which usually fills the sequence exactly.
    """
    combination: Combination = {}
    slack = room // 100
    while len(usable := np.flatnonzero(counts[: np.searchsorted(sizes, room, side="right")] > 0)):
        longest = usable[-1]
        if not end_in_pairs:
            chosen = [(longest, min(counts[longest], room // sizes[longest]))]
        elif not combination:
            chosen = [(longest, 1)]
        elif room > 2 * sizes[longest]:
            chosen = [(longest, min(counts[longest], (room - 1) // sizes[longest] - 1))]
        else:
            ending = _best_ending(sizes[usable], counts[usable], room, slack)
            chosen = [(usable[each], 1) for each in ending]
        for size, copies in chosen:
            combination[size] = combination.get(size, 0) + copies
            counts[size] -= copies
            room -= sizes[size] * copies
    return combination


def _best_ending(sizes: np.ndarray, counts: np.ndarray, room: int, slack: int) -> list[int]:
    """Return the one or two of these ascending sizes, by index, that fill the most of the room.

    Two must fill over `slack` tokens more than one, since later sequences need the short ones.
    """
    own = np.arange(len(sizes))
    partners = np.searchsorted(sizes, room - sizes, side="right") - 1
    partners -= (partners == own) & (counts == 1)  # a conversation cannot pair with itself
    totals = np.where(partners >= own, sizes + sizes[partners], 0)
    best = len(totals) - 1 - int(np.argmax(totals[::-1]))  # of equal pairs, the most even
    return [best, int(partners[best])] if totals[best] > sizes[-1] + slack else [len(sizes) - 1]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Hash each number as order.mix does with a key of 0."""
    x = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
