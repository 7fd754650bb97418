"""Small corpora, and the batches of a run on any number of ranks. The byte tokenizer makes tokens easy to predict."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
from harness import tiny

from titanlite.data import load_tokenizer, merge_states, open_data

EOS = 256


def documents(count, tag="d", seed=0, longest=40):
    rng = random.Random(seed)
    return [f"{tag}{i}:" + "x" * rng.randrange(longest) for i in range(count)]


def jsonl(texts, column="text"):
    return "".join(json.dumps({column: text}) + "\n" for text in texts).encode()


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def packed(texts):
    return [token for text in texts for token in [*text.encode(), EOS]]


def unpacked(tokens):
    """The whole documents in a run of byte tokens."""
    return "".join("\0" if token == EOS else chr(token) for token in tokens).split("\0")[:-1]


def corpus(*flags, vocab_size=320):
    config = tiny(*flags)
    return open_data(config, load_tokenizer(config.model.tokenizer), vocab_size=vocab_size)


def all_tokens(data):
    out = np.empty(len(data.parts[0].content), np.int64)
    data.parts[0].content.read(0, out)
    return out.tolist()


def tokens_of(dataset, *flags, **options):
    return all_tokens(
        corpus("--training.seq_len 1 --training.dataset", Path(dataset), *flags, **options)
    )


def rows_of(batch):
    """The rows of seq_len + 1 ids that a batch was made from."""
    return np.concatenate([batch.inputs[:, :1], batch.labels], axis=1)


def run(data, steps, ranks=1, batch=8, state=None):
    """The global batches [steps, batch, seq_len + 1], and the position after them as a checkpoint would hold it."""
    shares, states = [], []
    for rank in range(ranks):
        with contextlib.closing(
            data.train_loader(global_batch_size=batch, dp_rank=rank, dp_size=ranks)
        ) as loader:
            if state:
                loader.load_state_dict(state)
            shares.append([rows_of(next(loader)) for _ in range(steps)])
            states.append(loader.state_dict())
    return np.concatenate(shares, axis=1), json.loads(json.dumps(merge_states(states)))


def held_out_rows(data, ranks=1):
    """The rows that are scored, in a fixed order."""
    shares = [
        list(map(rows_of, data.held_out.batches(dp_rank=rank, dp_size=ranks)))
        for rank in range(ranks)
    ]
    assert (
        len({tuple(batch.shape for batch in share) for share in shares}) == 1
    )  # or a collective would hang
    return sorted(
        row.tolist() for share in shares for batch in share for row in batch if row[1] >= 0
    )


def mixture(folder, *sources):
    tables = (
        "[[data.sources]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in each.items())
        for each in sources
    )
    return "--job.config_file", write(Path(folder, "mixture.toml"), "".join(tables))
