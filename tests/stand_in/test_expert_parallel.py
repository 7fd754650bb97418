"""Expert parallelism over NCCL. The stand-in's values are all zero, so the routing is forced."""

import pytest
from on_cuda import LAYERS, train

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("names", "ranks", "passes"),
    [
        ("ep none", 2, 1),
        ("ep full", 4, 1),
        pytest.param("ep op tp", 4, 1, marks=slow),
        pytest.param("ep lean cp muon", 2, 1, marks=slow),
        pytest.param("ep accumulate once", 2, 4, marks=slow),
        pytest.param("ep compile full", 2, 1, marks=slow),
        pytest.param("ep compile op tensorwise", 2, 1, marks=slow),
    ],
)
def test_the_host_waits_once_for_each_layer(names, ranks, passes, tmp_path):
    counts = train(tmp_path, f"moe forced {names}", ranks=ranks, priced=False).counts
    assert counts.waits == LAYERS * passes


@pytest.mark.parametrize(("names", "ranks"), [("tp cp", 4), pytest.param("fsdp", 2, marks=slow)])
def test_without_expert_parallelism_it_never_waits(names, ranks, tmp_path):
    counts = train(tmp_path, f"moe forced {names}", ranks=ranks, priced=False).counts
    assert counts.collectives > 0 and counts.waits == 0
