"""A mixture of experts on one GPU: it never waits, and the meter prices its grouped matmuls."""

import pytest
import torch
from on_cuda import LAYERS, train
from test_meter import metered, ones

from benchmarks.stand_in.counters import counting
from titanlite.shims.grouped import float8_grouped_mm, grouped_mm

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("names", "grouped", "narrow"),
    [
        ("op", 7, 0),  # only the compiler sees that backward does not need `down` again
        pytest.param("muon full accumulate", 8 * 8, 0, marks=slow),
        pytest.param("compile tensorwise lean muon", 7, 6, marks=slow),
    ],
)
def test_a_step_with_experts_never_waits(names, grouped, narrow, tmp_path):
    run = train(tmp_path, f"moe {names}")
    assert sum(each.startswith("grouped_mm") for each in run.names("matmul")) == LAYERS * grouped
    assert run.number_of("float8 matmul") == LAYERS * narrow
    assert run.number_of("float32 matmul") >= LAYERS  # the routers
    assert run.counts.waits == 0


def test_the_price_of_a_grouped_matmul():
    rows, stack, ends = ones(512, 64), ones(4, 64, 128), ones(4, dtype=torch.int32)
    results, flops = ones(512, 128), 2 * 512 * 64 * 128
    moved = rows.nbytes + stack.nbytes + results.nbytes + ends.nbytes
    for right in (stack, results):
        [found] = metered(lambda right=right: grouped_mm(rows, right, ends))
        assert found[:3] == ("matmul", moved, flops)


@slow
def test_a_kernel_that_gathers_all_rows_is_priced_for_all_of_them():
    rows, places = ones(8 * 1024, 512), ones(1024, 8, dtype=torch.int64)
    gather = torch.compile(lambda: sum(rows[each] for each in places.unbind(1)), fullgraph=True)
    assert sum(each[1] for each in metered(gather)) >= rows.nbytes * 9 / 8


@slow
@pytest.mark.parametrize(
    ("names", "ranks", "waits"), [("compile", 1, 0), ("compile forced ep", 2, LAYERS)]
)
def test_float8_experts_run_torchaos_kernels_and_add_no_wait(names, ranks, waits, tmp_path):
    run = train(tmp_path, f"moe tensorwise experts8 op {names}", ranks=ranks)
    assert sum("grouped_mm" in each for each in run.names("float8 matmul")) == LAYERS * 6
    assert not any("grouped_mm" in each for each in run.names("matmul"))
    assert run.counts.waits == waits


@slow
def test_a_new_number_of_rows_does_not_tune_torchaos_kernels_again():
    multiply, stack = float8_grouped_mm(), ones(4, 128, 128).requires_grad_()
    for rows in (256, 272):
        with counting() as counts:
            result = multiply(ones(rows, 128), stack.mT, ones(4, dtype=torch.int32))
            result.backward(torch.ones_like(result))
    assert counts.waits == 0
