"""Tasks on a GPU use its fused attention kernels, and wait for it only at the end."""

import contextlib
import json

import pytest
import torch
from on_cuda import LAYERS, config_for
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.stand_in.counters import counting
from benchmarks.stand_in.ranks import first_of
from titanlite.evaluation import likelihood
from titanlite.evaluation.progress import Progress
from titanlite.shims.distributed import forget_meshes
from titanlite.trainer import Trainer


class Attentions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "attention" in op.name() or "safe_softmax" in op.name():
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def quiz(folder, choices):
    """Write a task of five long items, and return the flags that give each a pass of its own."""
    rows = [{"context": f"{n} " * 70, "choices": choices, "answer": 0} for n in range(5)]
    (task := folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--model.tokenizer_path bytes --validation.local_batch_size 1 --validation.tasks"
    return flags, task


@pytest.mark.parametrize(
    ("choices", "kernel"), [(["yes", "no"], "efficient"), (["A", "B"], "flash")]
)
def test_tasks(tmp_path, choices, kernel):
    trainer = Trainer(config_for(tmp_path, "tensorwise", *quiz(tmp_path, choices)))
    with contextlib.closing(trainer), counting() as counts, Attentions() as seen:
        trainer.suite.score(trainer.engine, Progress())
    assert seen.names == [f"aten::_scaled_dot_product_{kernel}_attention"] * 5 * 2
    assert counts.waits == 1


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        ("moe forced ep", 2),
        pytest.param("offload qwen3", 2, marks=pytest.mark.slow),
        pytest.param("pp tp tensorwise gather8", 8, marks=pytest.mark.slow),
    ],
)
def test_a_large_sharded_model_is_gathered_with_no_wait_and_then_freed(
    tmp_path, monkeypatch, names, ranks
):
    monkeypatch.setattr(likelihood, "KEPT_PARAMETERS", 0)
    forget_meshes()
    config = config_for(tmp_path, names, *quiz(tmp_path, ["yes", "no"]))
    with first_of(ranks), contextlib.closing(Trainer(config)) as trainer:
        trainer.suite.score(trainer.engine, Progress())  # the first call allocates workspaces
        before = torch.cuda.memory_allocated()
        with counting() as counts:
            trainer.suite.score(trainer.engine, Progress())
        assert counts.collectives > LAYERS
        assert counts.waits == 1 or "offload" in names  # which waits for each weight's upload
        # The last pass's ids stay until a garbage collection. A block's weights are far larger.
        assert torch.cuda.memory_allocated() - before < 10_000
