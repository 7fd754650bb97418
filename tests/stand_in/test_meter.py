"""The stand-in counts, and the meter prices, what can be worked out by hand."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.stand_in.counters import counting
from benchmarks.worker.gauges import Modeller

N = 4096


def ones(*size, dtype=torch.bfloat16):
    return torch.ones(size, dtype=dtype, device="cuda")


def metered(work):
    modeller = Modeller()
    for _ in range(3):
        with modeller.step():
            work()
    kernels = modeller.result["kernels"]
    return [(each["kind"], each["bytes"], each["flops"], each["launches"]) for each in kernels]


def test_launches_and_waits_are_counted():
    x = ones(N)
    with counting() as counts:
        x.view(2, -1).add_(1)
    assert (counts.launches, counts.waits) == (1, 0)
    with counting() as counts:
        assert x[0].item() == 0  # not 2: nothing was computed
    assert (counts.launches, counts.waits) == (1, 1)


def test_the_device_has_an_h100s_memory():
    ones(70 << 30, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError):
        ones(80 << 30, dtype=torch.uint8)
    torch.cuda.empty_cache()


def test_elementwise_bytes():
    x, row, wide = ones(N, N), ones(N), ones(N, N, dtype=torch.float32)
    assert metered(lambda: x + row.expand(N, N)) == [("aten", 2 * (2 * N * N + N), 0, 1)]
    assert metered(lambda: x.mul_(2)) == [("aten", 2 * 2 * N * N, 0, 1)]
    assert metered(lambda: wide.copy_(x)) == [("aten", (2 + 4) * N * N, 0, 1)]
    assert metered(wide.zero_) == [("aten", 4 * N * N, 0, 1)]


def test_matmuls_and_attention():
    a, b, q = ones(32, N), ones(64, N), ones(3, 8, 512, 128)
    assert metered(lambda: a @ b.T) == [("matmul", 2 * (96 * N + 32 * 64), 2 * 32 * N * 64, 1)]
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    one = ones(dtype=torch.float32)
    found = metered(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16))
    assert found == [("float8 matmul", 96 * N + 8 + 2 * 32 * 64, 2 * 32 * N * 64, 1)]
    [(kind, _, flops, _)] = metered(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert (kind, flops) == ("attention", 2 * (2 * 3 * 8 * 512 * 512 * 128) / 2)


def test_a_fused_kernel_moves_only_its_inputs_and_outputs():
    x, y = ones(N, N), ones(N, N)
    fused = torch.compile(lambda: F.silu(x) * y + x, fullgraph=True)
    assert metered(fused) == [("triton", pytest.approx(3 * 2 * N * N), 0, 1)]


def test_a_matmul_that_the_meter_cannot_see_is_an_error():
    @torch.library.custom_op("stand_in_test::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    with pytest.raises(SystemExit, match="0 of 1 matmuls were priced"):
        metered(lambda: square(ones(64, 64)))
