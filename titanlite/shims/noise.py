"""Hides the messages of libraries that a user can do nothing about."""

import logging
import warnings

_WARNINGS = (
    r".*(script_method|enable_symm_mem_for_group).* is deprecated",
    r".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated",
    r".*(all_gather_tensor|_all_gather_base|_reduce_scatter_base).* is deprecated",
    r"DTensor random operators may not have complete support on cpu",
    r"(?s).*Overriding a previously registered kernel",
    r"TensorFloat32 tensor cores",
    r"(?s).*Online softmax is disabled",
    r"Profiler clears events|Warning: Profiler clears events",
    # Inductor may hand back a view. That is safe in our block, which changes no input. A
    # user's block still gets the warning.
    r"FSDP2-wrapped module \(FSDPBlock\) returned a view",
)


def silence_libraries() -> None:
    for pattern in _WARNINGS:
        warnings.filterwarnings("ignore", message=pattern)
    # On import, torchao reports each CUDA library that it cannot load, and makes deprecated calls.
    for name in (
        "torchao",
        "torch.utils._pytree",
        "torch.distributed.tensor._redistribute",
        "torch._higher_order_ops.wrap",
        "torch._inductor.fx_passes.micro_pipeline_tp",  # the log counts what was fused
    ):
        logging.getLogger(name).setLevel(logging.ERROR)
