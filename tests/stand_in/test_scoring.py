"""Tasks on a GPU use its fused attention kernels, and wait for it only at the end."""

import contextlib
import json

import pytest
from on_cuda import config_for
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.stand_in.counters import counting
from titanlite.evaluation.progress import Progress
from titanlite.trainer import Trainer


class Attentions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "attention" in op.name() or "safe_softmax" in op.name():
            self.names.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("choices", "kernel"), [(["yes", "no"], "efficient"), (["A", "B"], "flash")]
)
def test_tasks(tmp_path, choices, kernel):
    rows = [{"context": f"{n} " * 70, "choices": choices, "answer": 0} for n in range(5)]
    (task := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--model.tokenizer_path bytes --validation.local_batch_size 1 --validation.tasks"
    trainer = Trainer(config_for(tmp_path, "tensorwise", flags, task))
    with contextlib.closing(trainer), counting() as counts, Attentions() as seen:
        trainer.suite.score(trainer.engine, Progress())
    assert seen.names == [f"aten::_scaled_dot_product_{kernel}_attention"] * 5 * 2
    assert counts.waits == 1
