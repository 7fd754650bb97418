"""This benchmark measures one rank's loader on shuffled token files in a slow bucket.

The bucket is the tests' S3 server, which runs on loopback in a process of its own and delays each
request by 50 ms. It needs the dev extra, and takes about half a minute.
"""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection

import numpy as np

from titanlite.config import load_config
from titanlite.data import Corpus, load_tokenizer, open_data

LATENCY_SECONDS, SEQ_LEN, SEQUENCES, GOAL = 0.05, 4096, 1024, 200_000
FILES, FILE_TOKENS = 32, 1 << 19


def serve(pipe: Connection) -> None:
    """Fill a bucket, send its URL and the environment that reaches it, and serve until told."""
    with importlib.import_module("tests.s3_server").S3Server() as server:
        random = np.random.default_rng(0)
        for number in range(FILES):
            ids = random.integers(50_000, size=FILE_TOKENS, dtype=np.uint16)
            server.filesystem.pipe_file(f"{server.url}/{number:03}.bin", ids.tobytes())
        server.latency = LATENCY_SECONDS
        pipe.send((server.url, dict(os.environ)))
        pipe.recv()


def measure(corpus: Corpus, batch_size: int) -> None:
    loader = corpus.train_loader(global_batch_size=8 * batch_size, dp_rank=3, dp_size=8)
    with contextlib.closing(loader):
        clock, cpu = time.perf_counter(), time.process_time()
        tokens = sum(next(loader).inputs.size for _ in range(SEQUENCES // batch_size))
        clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    one_by_one = SEQ_LEN / LATENCY_SECONDS
    print(
        f"  local batch {batch_size:2}: {tokens / clock:9,.0f} tokens/s, "
        f"{tokens / clock / GOAL:.1f} times the goal of {GOAL:,} and "
        f"{tokens / clock / one_by_one:.1f} times the most that one read at a time could give; "
        f"{cpu / SEQUENCES * 1000:.1f} ms of CPU time a sequence"
    )


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()  # so that a server that fails ends the wait
    url, environment = ours.recv()
    os.environ.clear()
    os.environ.update(environment)
    with tempfile.TemporaryDirectory() as cache:
        flags = [f"--training.dataset={url}", f"--data.cache_folder={cache}"]
        config = load_config([*flags, f"--training.seq_len={SEQ_LEN}", "--data.token_dtype=uint16"])
        start = time.perf_counter()
        corpus = open_data(config, load_tokenizer("bytes"), vocab_size=50_000)
        print(f"Opening {FILES} files with an empty cache: {time.perf_counter() - start:.1f} s")
        print(
            f"Sequences of {SEQ_LEN}, with {LATENCY_SECONDS * 1000:.0f} ms added to each request:"
        )
        for batch_size in (1, 16):
            measure(corpus, batch_size)
    ours.send("stop")
    server.join()
