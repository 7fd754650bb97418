"""Estimates the bytes that one microbatch takes in a mixture of experts, and the bytes it moves.

Each token is copied into a row for each of its experts. Routing is taken to be balanced, so under
expert parallelism a rank receives as many rows as it sends.
"""

from typing import NamedTuple

from titanlite.planning.workload import Workload

INDEX = 8  # the bytes of an index


class Routed(NamedTuple):
    """The bytes of the tensors in one sparse block."""

    tokens: float  # the block's input
    scores: float  # the router's, in float32
    indices: float  # one for each row
    rows: float  # the experts' inputs, or their outputs
    hidden: float  # an expert's hidden units for each row, which is half of gate_up's output


def routed(work: Workload) -> Routed:
    shape, tokens = work.shape, work.tokens / work.layout.tensor
    return Routed(
        tokens=tokens * shape.dim * work.width,
        scores=tokens * shape.n_experts * 4,
        indices=work.routed_rows * INDEX,
        rows=work.routed_rows * shape.dim * work.width,
        hidden=work.routed_rows * shape.expert_dim * work.width,
    )


def kept(work: Workload, mode: str) -> float:
    """Return the bytes that a mixture holds from its forward to its backward."""
    # Uncompiled, selective checkpointing also holds the results that other ranks sent back.
    unread = work.layout.expert > 1 and mode in ("op", "lean") and not work.compiled
    return _kept_for_backward(work, mode) + unread * routed(work).rows


def _kept_for_backward(work: Workload, mode: str) -> float:
    size, exchanges = routed(work), work.layout.expert > 1
    routing = size.indices * (1 + 2 * exchanges)  # the choices, and the order of arriving rows
    if mode == "full":
        return routing
    if mode in ("op", "lean"):
        return routing + size.scores + exchanges * size.rows + (mode == "op") * 2 * size.hidden
    # Uncompiled, it also holds the gate after its SiLU, and the hidden units before their scaling.
    hidden = size.hidden * (3 if work.compiled else 5)
    return routing + 3 * size.indices + size.scores + size.tokens + size.rows + hidden


def working(work: Workload, mode: str, attention: float) -> float:
    """Return the bytes that a sparse block adds, at its fullest, to those that it keeps.

    `attention` is what backward recomputes in the rest of the block.
    """
    size, exchanges = routed(work), work.layout.expert > 1
    recomputed = attention + _kept_for_backward(work, "none") - _kept_for_backward(work, mode)
    if work.compiled:
        # An exchange holds the rows as they are, as they arrive, and sorted. Backward makes its
        # first one before it recomputes anything, and then forms the gradients of the gate.
        in_gate = recomputed + size.rows + 3 * size.hidden
        return max(3 * size.rows * exchanges, in_gate) + 2 * size.tokens
    # Forward ends with two copies of the results, and an exchange that it makes adds two more. The
    # gate's backward holds three float32 copies of the hidden units.
    results = size.rows * (4 if exchanges and mode in ("none", "full") else 2)
    return recomputed + max(results, 3 * size.hidden * 4 / work.width)


def moved(work: Workload, mode: str) -> float:
    """Return the bytes that forward and backward read and write, besides the matmuls' operands."""
    size, exchanges = routed(work), work.layout.expert > 1
    # Forward writes the rows and reads the results. An exchange reads and writes both once more, to
    # sort them. Backward does the same, and recomputing the rows takes half of a forward.
    remakes_rows = mode == "full" or (mode != "none" and not exchanges)
    rows = (2 + remakes_rows / 2) * (2 + 4 * exchanges) * size.rows
    # The gate reads two values and writes one. Its backward moves about twice as much.
    gate = 3 * size.hidden * (3 if mode == "none" else 4)
    # Unfused, the gate takes three kernels, and the sums over rows make copies of them.
    return rows + (gate if work.compiled else 3 * (gate + 4 * size.rows))
