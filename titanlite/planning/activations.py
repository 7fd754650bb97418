"""The bytes that one microbatch takes in a block and in the loss."""

from titanlite.float8.recipe import FLOAT8_HEAD_SPAN
from titanlite.planning.workload import Workload


def kept(work: Workload, mode: str) -> float:
    """What a block holds from its forward to its backward."""
    shape, tp, cp = work.shape, work.layout.tensor, work.layout.context
    row = work.tokens * work.width  # the bytes of one column
    residual, attended = row * shape.dim / tp, row * work.queries
    projected, exchanged = (
        row * work.linears["attention.qkv"][0],
        row * (work.queries + 2 * work.keys),
    )
    gate_up = row * work.linears["feed_forward.gate_up"][0]
    if mode == "full":
        return residual
    if mode != "none":
        total = 2 * residual + attended + (mode == "op") * gate_up
        if work.compiled:
            return total + (exchanged + attended if cp > 1 else projected)
        # Uncompiled, the policy also holds results that backward never reads.
        return total + projected + (cp > 1) * (exchanged + attended) + (tp > 1) * residual
    total = 2 * residual + exchanged + attended + gate_up + shape.qk_norm * (projected + attended)
    total += sum(
        work.tokens * columns * _input_width(work, kind)
        for kind, (_, columns) in work.linears.items()
    )
    if work.compiled:
        return total
    total += gate_up / 2
    if (
        not work.policy.machine.gpu
    ):  # it has no fused norm, and holds two float32 tensors in place of the input
        total += (2 * residual + shape.qk_norm * row * (work.queries + work.keys)) * (
            8 / work.width - 1
        )
    return total


def _input_width(work: Workload, kind: str) -> float:
    """The bytes that a matmul keeps for each number of its input."""
    plain = (
        0 if kind == "attention.out" and work.layout.context == 1 else work.width
    )  # attention keeps that anyway
    gathered = work.layout.tensor > 1 and kind in ("attention.qkv", "feed_forward.gate_up")
    early = work.layout.tensor > 1 and work.recipe == "tensorwise"  # cast before it is gathered
    # The compiler prefers to make a float8 input again, unless that takes a collective.
    narrow = 0 if work.compiled and not gathered else 1 if early else plain
    return plain + work.float8[kind] * (narrow - plain)


def working(work: Workload, mode: str) -> float:
    """What a block's backward needs on top of what it kept: recomputed tensors, and their gradients."""
    gate_up, dim = work.linears["feed_forward.gate_up"][0], work.shape.dim
    columns = work.width * (gate_up + dim + dim / work.layout.tensor)
    # A cast to float8 goes through two float32 tensors. Compiled, it remakes the input that was not kept.
    fused = work.width + (0.25 if work.recipe == "tensorwise" else 1.5)
    columns += work.float8["feed_forward.gate_up"] * gate_up * (fused if work.compiled else 6)
    if work.compiled and work.layout.tensor > 1 and mode in ("op", "lean"):
        columns -= (
            work.width * dim
        )  # attention's input is gathered again only after the fullest moment
    return max(0, kept(work, "none") - kept(work, mode)) + work.tokens * columns


def loss(work: Workload) -> float:
    """Return the bytes of a chunk of logits, the head's gradient, and its input with its gradient."""
    policy = work.policy
    chunks = -(-work.tokens // policy.chunk_tokens)
    logits = work.tokens / chunks * work.shape.vocab_size / work.layout.tensor
    width = work.width + (0 if policy.compile_loss else 9)  # unfused: two float32 copies and a mask
    hidden = work.tokens * work.width * work.shape.dim * (2 + 1 / work.layout.tensor)
    if policy.float8 and policy.float8.head:
        # It holds the weight in two layouts, and each chunk's gradient until a span is complete.
        total = (4 + work.width) * (chunks > FLOAT8_HEAD_SPAN)
        return (
            logits * (width + 1 + min(chunks, FLOAT8_HEAD_SPAN)) + (2 + total) * work.table + hidden
        )
    return logits * width + 4 * work.table + hidden
