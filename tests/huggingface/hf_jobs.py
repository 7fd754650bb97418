"""Small jobs and what ranks do with them. It does not import transformers, which every rank would wait for."""

import contextlib
import functools

import numpy as np
import torch
import torch.nn.functional as F
from harness import metrics, tiny, words

from titanlite.config import load_config
from titanlite.evaluation import generation
from titanlite.evaluation.scoring import evaluate
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.models import Block
from titanlite.trainer import Trainer

SEQ_LEN, BATCH = 32, 4
WARM = (
    f"--training.seq_len {SEQ_LEN} --training.global_batch_size {BATCH} --training.local_batch_size 2 "
    "--training.steps 1 --data.no-shuffle --metrics.no-enable_tensorboard --validation.no-enable"
)


class ShiftBlock(Block):
    """It has a parameter of its own, and looks back at the previous token outside attention."""

    def __init__(self, shape):
        super().__init__(shape)
        self.mix = torch.nn.Parameter(torch.empty(shape.dim))

    def forward(self, x, context):
        rows = x.unflatten(0, context.cos.shape[:2])
        return super().forward(x + self.mix * F.pad(rows, (0, 0, 1, -1)).flatten(0, 1), context)


def only_watch(model):
    model.register_forward_hook(lambda module, inputs, output: None)


def scale_embedding(model):
    if model.embedding is not None:
        model.embedding.register_forward_hook(lambda module, inputs, output: output * 8)


def warm(source, *flags):
    return load_config(words(WARM, "--checkpoint.initial_load_path", source, *flags))


@contextlib.contextmanager
def trained(config):
    with contextlib.closing(Trainer(config)) as trainer:
        trainer.run()
        yield trainer


def train(folder, *flags):
    """A checkpoint whose weights have moved far from their start, so that a misplaced one shows."""
    with trained(
        tiny("--checkpoint.enable --optimizer.lr 0.03 --job.dump_folder", folder, *flags)
    ) as trainer:
        return trainer


def rows(tokens, count=BATCH):
    return torch.from_numpy(np.load(tokens).astype(np.int64)).unfold(0, SEQ_LEN + 1, SEQ_LEN)[
        :count
    ]


@torch.no_grad()
def logits(trainer, ids):
    return trainer.engine.parts[0](ids, torch.arange(ids.shape[1]).expand_as(ids)).unflatten(
        0, ids.shape
    )


def in_layouts(source, tokens, folder, layouts):
    """For each layout: the first loss, samples and a score from `source`, leaving a run that changed no weight."""
    generation.SAMPLE_TOKENS, results = 6, []
    for index, flags in enumerate(layouts):
        generation.KEPT_PARAMETERS = 10**9 * (index % 2)
        run = folder / str(index)
        config = warm(
            source, flags, "--checkpoint.enable --checkpoint.last_save_in_hf --optimizer.lr 0"
        )
        config = config.replace({"training.dataset": str(tokens), "job.dump_folder": str(run)})
        with trained(config) as trainer:
            texts = generation.sample_texts(trainer.engine, trainer.corpus.tokenizer, "def", 3)
        scoring = config.replace({"validation.dataset": str(tokens), "validation.samples": 5})
        score = evaluate(scoring, open_pretrained(run))
        results.append((metrics(run)[1] if score else None, texts, score))
    return results


@functools.cache
def source_text():
    """Real text, with the runs of spaces that strain a tokenizer's merges."""
    import argparse
    import inspect

    return inspect.getsource(argparse)
