"""What the tests share: a tiny job, and ways to launch it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from titanlite.config import load_config, model_shape
from titanlite.data import make_batch

ROOT = Path(__file__).parents[1]
TINY = (
    "--model.dim 64 --model.n_layers 2 --model.n_heads 8 --model.n_kv_heads 4 --model.head_dim 16 --model.ffn_dim 128 "
    "--model.vocab_size 320 --training.seq_len 32 --training.local_batch_size 2 --training.steps 4 "
    "--lr_scheduler.warmup_steps 2 --metrics.log_freq 1 --metrics.no-enable_tensorboard "
    "--validation.generate_samples 0"
)


def words(*flags):
    """Strings are split as a shell would; anything else, such as a path, is one word."""
    return [
        word
        for each in flags
        for word in (shlex.split(each) if isinstance(each, str) else [str(each)])
    ]


def tiny(*flags):
    return load_config(words(TINY, *flags))


def token_file(folder, count=20_000, vocab=320):
    path = Path(folder, "tokens.npy")
    np.save(path, np.random.default_rng(0).integers(vocab, size=count).astype(np.uint16))
    return path


def titanlite(*flags, status=0, env=None, program=(sys.executable, "-m", "titanlite"), cwd=None):
    """Run a command as a user would. It costs seconds, so most tests call the functions."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {})
    done = subprocess.run(
        [*program, *words(*flags)], env=environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def metrics(folder, key="loss"):
    """{step: value} from metrics.jsonl."""
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {each["step"]: each[key] for each in records if key in each}


def build(config, world_size=1):
    """An initialized engine, on this rank."""
    from titanlite.build import build_engine
    from titanlite.parallel.layout import resolve_layout
    from titanlite.parallel.world import World, local_device

    shape = model_shape(config.model)
    world = World(resolve_layout(config, shape, world_size), local_device(), meshed=world_size > 1)
    engine = build_engine(config, shape, world)
    engine.initialize()
    return engine


def policy_of(config, world_size=1):
    """On the CPU."""
    import torch

    from titanlite.build import policy_for
    from titanlite.parallel.layout import resolve_layout

    shape = model_shape(config.model)
    return policy_for(config, shape, resolve_layout(config, shape, world_size), torch.device("cpu"))


def random_rows(engine, seed=0):
    """This rank's rows of one global batch."""
    layout, length = engine.world.layout, engine.config.training.seq_len + 1
    rows = np.random.default_rng(seed).integers(
        engine.shape.vocab_size, size=(layout.global_batch, length)
    )
    return np.split(rows, layout.data)[engine.world.data_rank]


def random_batch(engine, seed=0):
    return make_batch(
        random_rows(engine, seed), 1 if engine.config.model.document_masking else None
    )


def step(engine, number, lr=1e-2):
    return engine.update(number, lr, engine.runner.train(random_batch(engine, number)))
