"""Estimates the bytes that one microbatch takes in a stock block, and in the loss."""

from titanlite.float8.recipe import FLOAT8_HEAD_SPAN
from titanlite.planning import experts
from titanlite.planning.workload import FORWARD_ONLY, Workload

GATE_UP = "feed_forward.gate_up"


def kept(work: Workload, mode: str) -> float:
    """Return the bytes that a block holds from its forward to its backward."""
    if mode == FORWARD_ONLY:
        return 0
    return _kept_outside_experts(work, mode) + work.sparse_share * experts.kept(work, mode)


def _kept_outside_experts(work: Workload, mode: str) -> float:
    shape, tp, cp = work.shape, work.layout.tensor, work.layout.context
    column = work.tokens * work.width  # the bytes of one number for each token
    residual = column * shape.dim / tp
    projected = column * work.linears["attention.qkv"][0]  # the output of the qkv matmul
    attention_inputs = column * (work.queries + 2 * work.keys)
    attention_output = column * work.queries
    gate_up = column * work.linears[GATE_UP][0]
    if mode == "full":
        return residual
    if mode in ("op", "lean"):
        total = 2 * residual + attention_output + (gate_up if mode == "op" else 0)
        exchanged = attention_inputs + attention_output  # by context parallelism's all-to-alls
        if work.compiled:
            return total + (exchanged if cp > 1 else projected)
        # Uncompiled, checkpointing also holds results that backward never reads.
        scattered = (tp > 1) * (1 - work.sparse_share) * residual
        return total + projected + (cp > 1) * exchanged + scattered
    total = 2 * residual + attention_inputs + attention_output + gate_up
    if shape.qk_norm:
        total += projected + attention_output
    for kind, (_, columns) in work.linears.items():
        total += work.tokens * columns * _input_width(work, kind)
    if work.compiled:
        return total
    total += gate_up / 2  # the gate after its SiLU
    if not work.policy.machine.gpu:
        # A CPU has no fused norm, and holds two float32 tensors in place of a norm's input.
        normalized = 2 * residual + shape.qk_norm * column * (work.queries + work.keys)
        total += normalized * (8 / work.width - 1)
    return total


def _input_width(work: Workload, kind: str) -> float:
    """Return the bytes that a matmul keeps for each number of its input."""
    shared = kind == "attention.out" and work.layout.context == 1  # attention keeps it anyway
    plain = 0 if shared else work.width
    gathered = work.layout.tensor > 1 and kind in ("attention.qkv", GATE_UP)
    if work.compiled and not gathered:
        # The compiler makes a float8 input again, except for the last matmul's.
        float8 = int(kind == "feed_forward.down" and not work.policy.recasts_activations)
    elif work.layout.tensor > 1 and work.recipe == "tensorwise":
        float8 = 1  # it was cast before the layer, so that the gather could move float8
    else:
        float8 = plain
    return plain + work.float8[kind] * (float8 - plain)


def working(work: Workload, mode: str) -> float:
    """Return the bytes that a block's backward adds: what it recomputes, and gradients of that."""
    gate_up, dim = work.linears[GATE_UP][0], work.shape.dim
    per_token = work.width * (gate_up + dim + dim / work.layout.tensor)
    # Uncompiled, the cast of a gradient to float8 goes through float32 tensors.
    compiled_cast = work.width + (0.25 if work.recipe == "tensorwise" else 1.5)
    per_token += work.float8[GATE_UP] * gate_up * (compiled_cast if work.compiled else 6)
    if work.compiled and work.layout.tensor > 1 and mode in ("op", "lean"):
        # Attention's input is gathered again only after the fullest moment.
        per_token -= work.width * dim
    recomputed = max(0, _kept_outside_experts(work, "none") - _kept_outside_experts(work, mode))
    sparse = experts.working(work, mode, recomputed) if work.sparse_share else 0
    return max(recomputed + work.tokens * per_token, sparse)


def loss(work: Workload) -> float:
    """Return the bytes of a chunk of logits, the head's gradient, and its input with a gradient."""
    chunks, logits = _chunks(work)
    # Unfused, the softmax makes two float32 copies of the logits, and a mask.
    width = work.width + (0 if work.policy.compile_loss else 9)
    hidden = work.tokens * work.width * work.shape.dim * (2 + 1 / work.layout.tensor)
    if not _has_float8_head(work):
        gradient = 4 * work.trained_head
        if chunks == 1 and work.layout.pipeline == 1:  # the softmax is over before it is allocated
            return max(logits * width, logits * work.width + gradient) + hidden
        return logits * width + gradient + hidden
    # It holds the weight in two layouts, and each chunk's gradient until a span is complete.
    waiting = min(chunks, FLOAT8_HEAD_SPAN) if work.trained_head else 0
    total = (4 + work.width) * work.trained_head if chunks > FLOAT8_HEAD_SPAN else 0
    return logits * (width + 1 + waiting) + 2 * work.table + total + hidden


def head_backward(work: Workload) -> float:
    """Return the bytes that the head needs to finish its weight's gradient."""
    chunks, logits = _chunks(work)
    if not _has_float8_head(work):  # a float32 gradient is scaled in place
        return (4 if work.width == 4 else 4 + work.width) * work.trained_head
    waiting = logits * min(chunks, FLOAT8_HEAD_SPAN) if work.trained_head else 0
    return waiting + (work.width + 4 * (chunks > FLOAT8_HEAD_SPAN)) * work.trained_head


def _chunks(work: Workload) -> tuple[int, float]:
    """Count the chunks of the loss, and the logits in each."""
    chunks = -(-work.tokens // work.policy.chunk_tokens)
    return chunks, work.tokens / chunks * work.shape.vocab_size / work.layout.tensor


def _has_float8_head(work: Workload) -> bool:
    return bool(work.policy.float8 and work.policy.float8.head)
