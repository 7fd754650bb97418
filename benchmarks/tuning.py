"""This module has the arithmetic of the optimizer study: its search, and its interpolation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

Point = tuple[int, ...]  # on each axis, how many steps of the grid from the starting value


def coordinate_search(
    loss_at: Callable[[Point], float], axes: int
) -> Iterator[tuple[Point, float]]:
    """Yield each point that is tried, with its loss. The caller stops when its budget is spent.

    The search moves along one axis for as long as the loss falls, then along the next, and so on
    round. The grid has no edge. It ends by itself at a point whose neighbours are all worse.
    """
    best: Point = (0,) * axes
    losses = {best: loss_at(best)}
    yield best, losses[best]
    previous = None
    while best != previous:
        previous = best
        for axis, direction in itertools.product(range(axes), (1, -1)):
            while True:
                point = _moved(best, axis, direction)
                if point not in losses:
                    losses[point] = loss_at(point)
                    yield point, losses[point]
                if losses[point] >= losses[best]:
                    break
                best = point


def is_bracketed(losses: dict[Point, float], axis: int, position: int) -> bool:
    """Tell whether this position has beaten both its neighbours, with all else equal."""
    return any(
        all(losses.get(_moved(point, axis, side), -math.inf) > loss for side in (1, -1))
        for point, loss in losses.items()
        if point[axis] == position
    )


def length_to_reach(
    target: float, loss_after: Callable[[int], float], lengths: Sequence[int], first: int
) -> float:
    """Return the length of run that would end at the target loss.

    From `first`, it tries shorter or longer `lengths` until two neighbours enclose the target.
    Between those, the loss is taken to be linear in the logarithm of the length.
    """
    index, loss = lengths.index(first), loss_after(first)
    onward = lengths[index::-1] if loss <= target else lengths[index:]
    for length, other in itertools.pairwise(onward):
        other_loss = loss_after(other)
        if (loss <= target) != (other_loss <= target):
            return length * (other / length) ** ((target - loss) / (other_loss - loss))
        loss = other_loss
    raise SystemExit(f"No two of the lengths {lengths} enclose a loss of {target:.3f}.")


def _moved(point: Point, axis: int, steps: int) -> Point:
    return (*point[:axis], point[axis] + steps, *point[axis + 1 :])
