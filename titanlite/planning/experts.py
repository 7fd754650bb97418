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
    size, exchanges = routed(work), work.layout.expert > 1
    routing = size.indices * (1 + 2 * exchanges)  # the choices, and the order of arriving rows
    if mode == "full":
        return routing
    if mode in ("op", "lean"):
        return routing + size.scores + exchanges * size.rows + (mode == "op") * 2 * size.hidden
    total = routing + 3 * size.indices + size.scores + size.rows + 3 * size.hidden
    if work.compiled:
        return total
    # The router's input in float32, the gate after its SiLU, and the hidden units before scaling.
    return total + size.tokens * 4 / work.width + 2 * size.hidden


def gradients(work: Workload) -> float:
    """Return the bytes of the activations' gradients at the fullest moment of backward."""
    size = routed(work)
    return size.rows + 2 * size.hidden + 2 * size.tokens


def moved(work: Workload, mode: str) -> float:
    """Return the bytes that forward and backward read and write, besides the matmuls' operands."""
    size = routed(work)
    # Copying tokens into rows writes them, and summing the results reads them. Each side of an
    # exchange sorts them once more. Backward does the same, the other way round.
    copies = 2 + 4 * (work.layout.expert > 1)
    passes = 2 + {"none": 0, "full": 0.5}.get(mode, 0.5 * (work.layout.expert == 1))
    gate = 3 * size.hidden * (3 if mode == "none" else 4)
    return passes * copies * size.rows + (gate + 4 * size.rows * (not work.compiled)) * (
        1 if work.compiled else 3
    )
