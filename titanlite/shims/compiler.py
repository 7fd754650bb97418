"""Settings of torch.compile, and the pass that decides what forward keeps for backward."""

from typing import Any

import torch
import torch._dynamo
from torch._functorch import partitioners
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from titanlite.shims.patching import patch

aten = torch.ops.aten

MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten._scaled_mm.default}
# Besides matmuls, selective checkpointing keeps attention, collectives and float8's tiny maxima.
COSTLY_OPS = {
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.higher_order.flex_attention,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
    torch.ops._c10d_functional.all_to_all_single.default,
    aten.max.default,
    aten.amax.default,
}


def prepare_compiler() -> None:
    patch(partitioners, "has_recomputable_rng_ops", _recomputes_random_ops)
    # At its recompile limit dynamo would go on in eager, where float8 runs at half speed.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


def _recomputes_random_ops(module: GraphModule) -> bool:
    """Say whether the graph recomputes anything that is really random.

    torch counts attention as random even without dropout, and saves the generator's state for it.
    On 2.13 that state lands behind a saved DeviceMesh, which crashes full checkpointing under
    tensor parallelism.
    """

    def is_random(node: Any) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            return False
        names = [each.name for each in node.target._schema.arguments]
        return "dropout_p" not in names or bool(
            (dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p")
        )

    return any(partitioners.must_recompute(node) and is_random(node) for node in module.graph.nodes)


def _argument(placeholder: Node) -> int | None:
    """Which of the function's arguments this is. A tensor subclass becomes several placeholders."""
    source = placeholder.meta["desc"]
    while hasattr(source, "base"):
        source = source.base
    return getattr(source, "idx", None)


def _recompute(node: Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)


def _recompute_elementwise(node: Node, seen: set[Node]) -> None:
    """Recompute a node and the elementwise work before it, or that would be saved in its place."""
    op: Any = node.target
    cheap = torch.Tag.pointwise in getattr(op, "tags", ()) or getattr(op, "is_view", False)
    if node not in seen and (cheap or op is torch.ops.prims.convert_element_type.default):
        seen.add(node)
        if getattr(node.meta.get("val"), "ndim", 0) > 1:
            _recompute(node)
            for source in node.all_input_nodes:
                _recompute_elementwise(source, seen)


class RecomputeCasts(CustomPartitionerFn):
    """Keeps no copy of a weight from forward to backward, and on request no float8 activation.

    Left alone, the partitioner saves each weight's cast or transpose, unsharded. That is 5 GiB a
    GPU for an 8B model.
    """

    def __init__(self, *, of_activations: bool) -> None:
        self.of_activations = of_activations

    def __call__(
        self, gm: GraphModule, joint_inputs: Any, **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        weights = options["static_lifetime_input_indices"]
        inputs = gm.graph.find_nodes(op="placeholder")
        from_weights = {node for node in inputs if _argument(node) in weights}
        for node in gm.graph.nodes:
            if node.op != "call_function" or not node.all_input_nodes:
                continue
            if set(node.all_input_nodes) <= from_weights:
                from_weights.add(node)
            value = node.meta.get("val")
            if not isinstance(value, torch.Tensor) or value.ndim != 2:
                continue
            if any(statically_known_true(size == 1) for size in value.shape):
                continue  # scales may stay
            if node in from_weights:
                _recompute(node)
            elif self.of_activations and value.is_floating_point() and value.itemsize == 1:
                _recompute_elementwise(node, set())
        return partitioners.min_cut_rematerialization_partition(gm, joint_inputs, **options)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), extra=str(self.of_activations))
