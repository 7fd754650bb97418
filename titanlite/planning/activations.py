"""The bytes that one microbatch takes in a block and in the loss."""

from titanlite.planning.job import Job


def kept(job: Job, mode: str) -> float:
    """What a block holds from its forward to its backward."""
    shape, tp, cp = job.shape, job.layout.tensor, job.layout.context
    row = job.tokens * job.width  # the bytes of one column
    residual, attended = row * shape.dim / tp, row * job.queries
    projected, exchanged = row * job.linears["attention.qkv"][0], row * (job.queries + 2 * job.keys)
    gate_up = row * job.linears["feed_forward.gate_up"][0]
    if mode == "full":
        return residual
    if mode != "none":
        total = 2 * residual + attended + (mode == "op") * gate_up
        if job.compiled:
            return total + (exchanged + attended if cp > 1 else projected)
        # Uncompiled, the policy also holds results that backward never reads.
        return total + projected + (cp > 1) * (exchanged + attended) + (tp > 1) * residual
    total = 2 * residual + exchanged + attended + gate_up + shape.qk_norm * (projected + attended)
    total += sum(
        job.tokens * columns * _input_width(job, kind) for kind, (_, columns) in job.linears.items()
    )
    if job.compiled:
        return total
    total += gate_up / 2
    if not job.on_gpu:  # it has no fused norm, and holds two float32 tensors in place of the input
        total += (2 * residual + shape.qk_norm * row * (job.queries + job.keys)) * (
            8 / job.width - 1
        )
    if not job.fsdp and job.width == 2 and not job.config.training.gather_once_per_step:
        total += 2 * job.block  # the weights' casts
    return total


def _input_width(job: Job, kind: str) -> float:
    """The bytes that a matmul keeps for each number of its input."""
    plain = (
        0 if kind == "attention.out" and job.layout.context == 1 else job.width
    )  # attention keeps that anyway
    gathered = job.layout.tensor > 1 and kind in ("attention.qkv", "feed_forward.gate_up")
    early = (
        job.layout.tensor > 1 and job.config.float8.recipe_name == "tensorwise"
    )  # cast before it is gathered
    # The compiler prefers to make a float8 input again, unless that takes a collective.
    narrow = 0 if job.compiled and not gathered else 1 if early else plain
    return plain + job.float8[kind] * (narrow - plain)


def working(job: Job, mode: str) -> float:
    """What a block's backward needs on top of what it kept: recomputed tensors, and their gradients."""
    gate_up, dim = job.linears["feed_forward.gate_up"][0], job.shape.dim
    columns = job.width * (gate_up + dim + dim / job.layout.tensor)
    # A cast to float8 goes through two float32 tensors. Compiled, it remakes the input that was not kept.
    fused = job.width + (0.25 if job.config.float8.recipe_name == "tensorwise" else 1.5)
    columns += job.float8["feed_forward.gate_up"] * gate_up * (fused if job.compiled else 6)
    if job.compiled and job.layout.tensor > 1 and mode in ("op", "lean"):
        columns -= (
            job.width * dim
        )  # attention's input is gathered again only after the fullest moment
    return max(0, kept(job, "none") - kept(job, mode)) + job.tokens * columns


def loss(job: Job) -> float:
    """One chunk of logits, the head's float32 gradient, and its input with that input's gradient."""
    config = job.config
    limit = config.training.loss_chunk_tokens or (2048 if job.on_gpu else 512)
    logits = job.tokens / -(-job.tokens // limit) * job.shape.vocab_size / job.layout.tensor
    width = job.width + (
        0 if config.compile.covers("loss") else 9
    )  # unfused, two float32 copies and a mask
    hidden = job.tokens * job.width * job.shape.dim * (2 + 1 / job.layout.tensor)
    if config.float8.enable and config.float8.head:
        return logits * (width + job.width + 2) + (6 + job.width) * job.table + hidden
    return logits * width + 4 * job.table + hidden
