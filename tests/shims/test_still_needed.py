"""Each test shows that torch or torchao still has the fault that one of the shims works around.

When one fails after an upgrade, remove the shim that it names, as soon as the oldest supported
version is rid of the fault too. They run on the pinned versions only, and in a process of their
own, since other tests leave the shims in place.
"""

import contextlib
import multiprocessing
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

PINS = re.findall(
    r"^(torch|torchao)==([\d.]+)", (ROOT / "scripts/constraints.txt").read_text(), re.M
)
FLOAT8 = torch.float8_e4m3fn
PROBES = {}


def keeps(shim):
    def register(probe):
        PROBES[probe] = shim
        return probe

    return register


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function._opname)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def group(backend, size):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers "fake")

    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


@keeps("grouped.grouped_mm")
def the_grouped_matmul_cannot_be_traced_in_float32():
    rows, stack = torch.empty(8, 16, device="meta"), torch.empty(2, 16, 16, device="meta")
    ends = torch.empty(2, dtype=torch.int32, device="meta")
    with pytest.raises(RuntimeError, match="BF16"):
        torch.nn.functional.grouped_mm(rows, stack, offs=ends)


@keeps("distributed.allow_float8_over_gloo")
def gloo_refuses_float8():
    from torch.distributed._functional_collectives import all_gather_tensor

    with group("gloo", 1) as world:
        assert all_gather_tensor(torch.ones(4), 0, world).sum() == 4
        with pytest.raises(RuntimeError, match="scalar type"):
            all_gather_tensor(torch.ones(4, dtype=FLOAT8), 0, world).wait()


@keeps("distributed.set_timeout")
def no_public_function_sets_a_timeout():
    assert not hasattr(dist, "set_timeout")


@keeps("distributed.forget_meshes")
def meshes_with_different_groups_compare_equal():
    with group("fake", 4):
        old, new = (dist.init_device_mesh("cpu", (2, 2)) for _ in range(2))
        assert old.get_group(0) is not new.get_group(0)
        assert old == new and hash(old) == hash(new)


@keeps("fsdp.gather_in_place")
def fsdp_copies_weights_out_of_its_gather():
    from torch.distributed.fsdp import fully_shard

    with group("fake", 2):
        layer = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
        layer._set_unshard_async_op(True)
        with Operators() as ran:
            layer(torch.ones(4))
    assert "split_with_sizes_copy" in ran.names


@keeps("fsdp_parameters.placing_on")
def fsdp_exports_no_way_to_name_a_parameters_mesh():
    from torch.distributed import fsdp

    assert not hasattr(fsdp, "ShardPlacementResult")


@keeps("fsdp_parameters.gather_in_float32")
def fsdp_has_one_precision_for_a_unit_and_its_gradients():
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import foreach_reduce

    fields = set(MixedPrecisionPolicy.__dataclass_fields__)
    assert fields == {"param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs"}
    with group("fake", 2), pytest.raises(AssertionError, match="uniform gradient dtype"):
        foreach_reduce([], [torch.ones(2), torch.ones(2).bfloat16()], *[None] * 12)


@keeps("fsdp_parameters.skip_needless_division")
def fsdp_divides_by_1_in_a_group_of_one():
    from torch.distributed.fsdp import fully_shard

    with group("fake", 1):
        layer = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (1,)))
        layer.set_gradient_divide_factor(1.0)
        loss = layer(torch.ones(4)).sum()
        with Operators() as ran:
            loss.backward()
    assert "div" in ran.names


@keeps("fake._allow_coalesced_gathers")
def the_coalesced_gather_has_no_fake_form():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert not has_kernel("c10d::allgather_into_tensor_coalesced_", "Meta")


@keeps("compiler._recomputes_random_ops")
def the_partitioner_counts_attention_as_random():
    from torch._functorch.partitioners import has_recomputable_rng_ops
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.checkpoint import CheckpointPolicy

    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    for name in ("flash", "cudnn"):  # the GPU's kernels, in a graph that a CPU can trace
        module = make_fx(lambda x: attention(x, x, x)[0])(torch.ones(1, 1, 4, 8))
        (node,) = module.graph.find_nodes(op="call_function", target=attention)
        node.target = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention").default
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        assert has_recomputable_rng_ops(module)


@keeps("compiler.RecomputeCasts")
def the_partitioner_saves_a_weights_cast():
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.partitioners import min_cut_rematerialization_partition as partition

    layer = aot_function(lambda x, w: x @ w.bfloat16().T, lambda g, _: g, partition_fn=partition)
    x = torch.ones(2, 8, dtype=torch.bfloat16, requires_grad=True)
    saved = layer(x, torch.ones(8, 8, requires_grad=True)).grad_fn.saved_tensors
    assert [each.dtype for each in saved if each.numel() == 64] == [torch.bfloat16]


@keeps("compiler.prepare_compiler")
def dynamo_goes_on_uncompiled_at_its_recompile_limit():
    assert not torch._dynamo.config.fail_on_recompile_limit_hit


@keeps("float8.fuse_casts_before_gathers")
def torchao_casts_in_several_passes_before_a_gather():
    from torchao.float8 import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    weight = Weight(torch.ones(16, 16), LinearMMConfig(), FLOAT8, torch.tensor(2.0))
    with Operators() as ran:
        weight.fsdp_pre_all_gather(None)
    assert {"mul", "clamp", "_to_copy"} <= set(ran.names)


@keeps("float8.convert_in_place")
def torchao_drops_the_hooks_of_a_layer_that_it_converts():
    from torchao.float8.float8_linear import Float8Linear

    layer = torch.nn.Linear(16, 16)
    layer.register_forward_hook(lambda *_: None)
    assert not Float8Linear.from_float(layer)._forward_hooks


@keeps("float8.provide_cpu_matmul")
def the_cpus_float8_matmul_widens_number_by_number():
    """That conversion is what makes it slow. The shim looks the values up in a table."""
    if torch.cpu._is_amx_tile_supported():
        return "torch has a float8 kernel for this CPU"
    x, scale = torch.ones(16, 16, dtype=FLOAT8), torch.tensor(1.0)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        torch._scaled_mm(x, x.T, scale, scale, out_dtype=torch.float32)
    copies = [each for each in profile.function_events if each.name == "aten::copy_"]
    assert sum("c10::Float8_e4m3fn" in each.input_dtypes for each in copies) >= 2


@keeps("tensors.zero_gradient")
def zeros_like_fails_on_a_float8_tensor():
    from torchao.float8 import Float8TrainingTensor, LinearMMConfig

    values, scale = torch.ones(4, dtype=FLOAT8), torch.tensor(1.0)
    with pytest.raises(NotImplementedError):
        torch.zeros_like(Float8TrainingTensor(values, scale, torch.float32, LinearMMConfig()))


@keeps("async_tp._emulate")
def async_tp_has_no_operators_and_no_transports_for_a_cpu():
    import torch.distributed._symmetric_memory as symmetric

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert not has_kernel("symm_mem::fused_all_gather_matmul", "CPU")
    assert not has_kernel("symm_mem::fused_matmul_reduce_scatter", "CPU")
    x, whole, failure = torch.ones(2, 2), torch.ones(4, 2), (RuntimeError, AssertionError)
    with group("fake", 2) as world:
        with pytest.raises(failure, match=r"(?i)cuda|nvidia"):
            symmetric._pipelined_multi_all_gather_and_consume([x], None, [whole], world.group_name)
        with pytest.raises(failure, match=r"(?i)cuda|nvidia"):
            symmetric._pipelined_produce_and_all2all(None, whole, world.group_name)


@keeps("async_tp.enable")
def async_tps_pass_needs_nccl_and_the_deprecated_switch():
    from torch._inductor.fx_passes import micro_pipeline_tp
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    for fuse in ("fuse_all_gather_matmul", "fuse_matmul_reduce_scatter"):
        called = set(getattr(micro_pipeline_tp, fuse).__code__.co_names)
        assert {"is_nccl_available", "is_symm_mem_enabled_for_group"} <= called
    with group("fake", 2) as world:
        assert not is_symm_mem_enabled_for_group(world.group_name)


@keeps("launcher.torchrun")
def torchrun_rewrites_arguments_and_ends_on_a_signal():
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.utils import macros

    assert macros.substitute(["a$$b"], "0") == ["a$b"]
    with pytest.raises(api.SignalException):
        api._terminate_process_handler(signal.SIGTERM, None)


@keeps("usage.watching_blanks")
def the_version_counter_misses_a_write_through_data():
    tensor = torch.empty(2)
    tensor.data.zero_()
    assert tensor._version == 0


def run(probe):
    """Return the reason to skip, if there is one."""
    try:
        return probe()
    except pytest.fail.Exception as error:  # it cannot be pickled
        raise AssertionError(str(error)) from None


@pytest.fixture(scope="module")
def unpatched():
    if any(version(name).split("+")[0] != pinned for name, pinned in PINS):
        pytest.skip(f"needs the pinned versions: {dict(PINS)}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.xdist_group("unpatched")
@pytest.mark.parametrize("probe", PROBES, ids=PROBES.get)
def test_a_shim_is_still_needed(unpatched, probe):
    if reason := unpatched.submit(run, probe).result():
        pytest.skip(reason)
