"""Small tasks, and what ranks do with them. It does not import transformers or the harness."""

import contextlib
import json
import os
import random
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from flags import case
from harness import words

from titanlite.evaluation import likelihood, tasks
from titanlite.run import observe
from titanlite.trainer import Trainer

WORDS = ["a", "the", "cat", "cats", "sat", "café", "on", "mat", "東京"]


def sentence(generator, low, high):
    return " ".join(generator.choices(WORDS, k=generator.randint(low, high)))


def items(count, seed=0, context=(0, 3), choice=(1, 2)):
    """So few words make contexts and choices that are equal, or the beginnings of others."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        choices = [sentence(generator, *choice) for _ in range(generator.randint(2, 4))]
        text = sentence(generator, *context) + generator.choice(["", "", " ", "\n"])
        rows.append(
            {"context": text, "choices": choices, "answer": generator.randrange(len(choices))}
        )
    return rows


def jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def sets(**paths):
    tables = ", ".join(f'{{name = "{name}", path = "{path}"}}' for name, path in paths.items())
    return f"--validation.sets '[{tables}]'"


def data_flags(folder):
    """Text to train on, two sets of unequal sizes, and a task."""
    generator = random.Random(1)
    for name, count in (("train", 200), ("one", 7), ("two", 2)):
        jsonl(folder / f"{name}.jsonl", [{"text": sentence(generator, 3, 9)} for _ in range(count)])
    named = sets(one=folder / "one.jsonl", two=folder / "two.jsonl")
    task = jsonl(folder / "quiz.jsonl", items(23))
    return ["--training.dataset", folder / "train.jsonl", named, "--validation.tasks", task]


def scale_logits(model):
    """A converter that replaces the head's forward, and hooks it too."""
    forward = model.head.forward
    model.head.forward = lambda hidden, labels: forward(3 * hidden, labels)
    model.head.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.1, inputs[1]))


@contextlib.contextmanager
def recording():
    """Yields a list that gets each validation's log-probabilities and greedy flags."""
    found = []

    def record(*arguments):
        found.append(likelihood.likelihoods(*arguments))
        return found[-1]

    with mock.patch.object(tasks, "likelihoods", record):
        yield found


def trained(config, callbacks=()):
    with contextlib.closing(Trainer(config, callbacks)) as trainer:
        trainer.run()
        return trainer


def in_layouts(folder, flags, layouts):
    """For each layout: the untrained model's row, and its tasks' log-probabilities."""
    results = []
    for index, names in enumerate(layouts):
        more = "--model.n_layers 4 --validation.local_batch_size 2 --compile.backend aot_eager"
        config = case(names, more, *flags, "--job.dump_folder", folder / str(index))
        with (
            contextlib.closing(Trainer(config)) as trainer,
            recording() as found,
            mock.patch.object(likelihood, "KEPT_PARAMETERS", 10**9 * (index % 2)),
        ):
            row, _ = observe.validate(trainer.engine, trainer.corpus, trainer.suite, lambda: 0)
        results.append((row, *found[0]))
    return results


def with_and_without(folder, flags, names, turned_off):
    """Return each run's steps, last weights, generators' states and number of graphs."""
    results = []
    for index, more in enumerate([flags, [*flags, turned_off]]):
        torch.compiler.reset()
        counts = torch._dynamo.utils.counters["stats"]
        counts.clear()
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        job = "--training.steps 3 --validation.freq 1 --compile.backend aot_eager --job.dump_folder"
        trainer = trained(case(names, *more, job, folder / f"{names}{index}"))
        weights = [likelihood.whole(each).tolist() for each in trainer.engine.weights().values()]
        draws = torch.rand(1).item(), random.random(), np.random.rand()
        rows = trainer.records.rows()
        assert any(key.startswith("task/") for key in rows[-1]) == (index == 0)
        keys = "loss", "grad_norm", "balance_loss", "expert_load"
        steps = [[row.get(key) for key in keys] for row in rows if "loss" in row]
        results.append((steps, weights, draws, counts["unique_graphs"]))
    return results


def stopped_within_validation(folder, flags, names, victim=0):
    """One rank gets a signal at its second pass. Return the passes and the rows of two launches."""
    job = (
        "--training.steps 3 --validation.freq 2 --validation.local_batch_size 1 --checkpoint.enable"
    )
    config = case(names, *flags, job, *words("--job.dump_folder", folder / "stopped"))
    passes, forward = [], likelihood._forward

    def counted(engine, *arguments):
        passes.append(engine.world.rank)
        if passes == [victim] * 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(engine, *arguments)

    with (
        mock.patch.object(likelihood, "_forward", counted),
        mock.patch.object(observe, "GRACE_SECONDS", 0),
    ):
        first = trained(config).records.rows()
        before = len(passes)
        second = trained(config).records.rows()
    return before, (len(passes) - before) // 2, first, second


def together(*jobs):
    """Lets one group of ranks do several jobs."""
    return [function(*arguments) for function, *arguments in jobs]
