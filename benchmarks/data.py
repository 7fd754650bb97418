"""This benchmark measures tokenizing, the loader and start-up.

It takes about three minutes, and downloads three tokenizers from the Hugging Face Hub.
"""

import argparse
import base64
import itertools
import json
import multiprocessing
import re
import shutil
import sys
import sysconfig
import tempfile
import time
import tracemalloc
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from huggingface_hub import hf_hub_download

from titanlite.config import load_config
from titanlite.data import Corpus, Tokenizer, load_tokenizer, open_data
from titanlite.data.cache import Cache
from titanlite.data.conversation_shards import ConversationShard
from titanlite.data.conversations import Conversations
from titanlite.data.files import File
from titanlite.data.tokenizer import TiktokenTokenizer, TokenizersTokenizer, cores

CORPUS_CHARS, DOCUMENT_CHARS, ROUNDS = 6_000_000, 2000, 3
CHAT_MODEL, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", "--training.seq_len=16384"


def opened(dataset: Path, tokenizer: Tokenizer, *flags: str) -> Corpus:
    config = load_config(
        [f"--training.dataset={dataset}", f"--data.cache_folder={dataset.parent}/cache", *flags]
    )
    return open_data(config, tokenizer, vocab_size=2**20)


def timed(work: Callable[[], object]) -> np.ndarray:
    """Return the seconds that `work` takes on the clock, and in CPU time over all threads."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - start


def peak_megabytes(dataset: Path, tokenizer: str, *flags: str) -> float:
    """Open the data in a new process, and return its peak. ru_maxrss would include the parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return (
            int(
                re.findall(
                    r"VmHWM:\s*(\d+)",
                    pool.apply(_status_after_opening, (dataset, tokenizer, flags)),
                )[0]
            )
            / 1000
        )


def _status_after_opening(dataset: Path, tokenizer: str, flags: tuple[str, ...]) -> str:
    opened(dataset, load_tokenizer(tokenizer), *flags)
    return Path("/proc/self/status").read_text()


def as_tiktoken(tokenizer_json: str, path: Path) -> str:
    """Write GPT-2's merges in Llama 3's format."""
    # GPT-2's vocabulary writes the unprintable bytes as U+0100 and up.
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte = {chr(b): b for b in plain} | {
        chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*plain}))
    }
    ranks = json.loads(Path(tokenizer_json).read_bytes())["model"]["vocab"].items()
    path.write_bytes(
        b"".join(
            b"%s %d\n" % (base64.b64encode(bytes(byte[c] for c in word)), i) for word, i in ranks
        )
    )
    return str(path)


def library_batch(tokenizer: Any, texts: list[str]) -> object:
    if isinstance(tokenizer, TokenizersTokenizer):
        return [
            each.ids
            for each in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]
    if isinstance(tokenizer, TiktokenTokenizer):
        return tokenizer.backend.encode_ordinary_batch(texts, num_threads=cores())
    return tokenizer.backend.encode(texts, num_threads=cores())


def source_text() -> str:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="replace") for path in sources * 2)[:CORPUS_CHARS]


def tokenizing(folder: Path) -> None:
    text = source_text()
    texts = [text[at : at + DOCUMENT_CHARS] for at in range(0, len(text), DOCUMENT_CHARS)]
    small, large = folder / "small.jsonl", folder / "large.jsonl"
    small.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    large.write_text(small.read_text() * 10)
    gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    print(
        f"Tokenizing {len(text) / 1e6:.0f} MB on {cores()} cores, file to cache, "
        "against the library's batch call:"
    )
    for path in (
        gpt2,
        hf_hub_download("google-t5/t5-small", "spiece.model"),
        as_tiktoken(gpt2, folder / "gpt2.model"),
    ):
        tokenizer, rounds = load_tokenizer(path), []
        for _ in range(ROUNDS):  # the two sides take turns, so that both meet the same load
            library = timed(partial(library_batch, tokenizer, texts))
            rounds.append([library, timed(partial(opened, small, tokenizer))])
            shutil.rmtree(folder / "cache")
        library, ours = np.min(rounds, axis=0)
        (clock, cpu), kind = library / ours, Path(path).name
        print(
            f"  {kind:16}{len(text) / ours[0] / 1e6:5.1f} MB/s, "
            f"{clock:.0%} of its speed ({cpu:.0%} by CPU)"
        )
    once, tenfold = peak_megabytes(small, gpt2), peak_megabytes(large, gpt2)
    print(
        f"  peak memory {once:.0f} MB, "
        f"and {tenfold:.0f} MB at ten times the text ({tenfold / once:.2f}x)"
    )


def conversations(folder: Path) -> None:
    import transformers

    theirs: Any = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    theirs.model_max_length = sys.maxsize  # or it warns of each long conversation
    tokenizer, path, text = load_tokenizer(CHAT_MODEL), folder / "chats.jsonl", source_text()
    print(
        f"Tokenizing conversations on {cores()} cores, file to cache, "
        "against one batched call of apply_chat_template:"
    )
    for exchanges, chars in ((1, 60), (3, 400), (20, 400)):
        count = len(text) // (chars + 60)
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text[n * chars : (n + 1) * chars]}
            for n in range(count - count % (2 * exchanges))
        ]
        chats = [messages[at : at + 2 * exchanges] for at in range(0, len(messages), 2 * exchanges)]
        path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
        rounds = []
        for _ in range(ROUNDS):
            library = timed(partial(theirs.apply_chat_template, chats))
            rounds.append([library, timed(partial(opened, path, tokenizer, LONG))])
            shutil.rmtree(folder / "cache")
        library, ours = np.min(rounds, axis=0)
        clock, cpu = library / ours
        print(
            f"  {len(chats):6,} of {2 * exchanges:2} messages of {chars:3} characters: "
            f"{clock:.2f} times its speed ({cpu:.2f} by CPU)"
        )
    peaks, lines = [], path.read_text()
    for copies in (1, 10):
        path.write_text(lines * copies)
        peaks.append(f"{peak_megabytes(path, CHAT_MODEL, LONG):.0f} MB")
        peaks[-1] += f" for a file of {path.stat().st_size / 1e6:.0f} MB"
    print(f"  peak memory {', and '.join(peaks)}")


def packing(folder: Path) -> None:
    random, cache = np.random.default_rng(0), Cache(str(folder / "cache"))

    def pack(lengths: np.ndarray) -> float:
        """Pack a shard that has only its table of sizes, and return the share of padding."""
        table = lengths[(lengths >= 20) & (lengths <= 4096)].astype("<u4").repeat(2).tobytes()
        file = File("sizes", sys.maxsize, "", lambda *_: table, local=True)
        shard = ConversationShard(file, uuid.uuid4().hex, 0, len(table) // 8)
        found = Conversations([shard], cache, 1).packed(4096, scatter=True).summary
        return 1 - found.tokens / (found.sequences * 4096)

    long_tailed: Callable[[int], Any] = partial(random.lognormal, np.log(500), 1)
    kinds = {"log-normal around 500": long_tailed}
    for low, high in ((20, 300), (20, 2000), (20, 4096), (800, 2500), (1200, 2200)):
        kinds[f"even from {low} to {high}"] = partial(random.integers, low, high + 1)
    print("Padding in sequences of 4,096 tokens, for 1,000, 10,000 and 100,000 conversations:")
    for name, draw in kinds.items():
        print(f"  {name:<24}", *(f"{pack(draw(10**power)):6.2%}" for power in (3, 4, 5)))
    lengths = long_tailed(10**6).clip(20, 4096)
    seconds = timed(partial(pack, lengths))[1]
    tracemalloc.start()
    pack(lengths)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(f"Packing a million log-normal ones: {seconds:.1f} s of CPU time, and {peak:.0f} MB")


def token_files(folder: Path) -> None:
    tokenizer, path = load_tokenizer("bytes"), folder / "random.npy"
    np.save(path, np.random.default_rng(0).integers(2**17, size=2**24, dtype=np.uint32))
    print("The loader, shuffled and prefetching, per second of CPU time:")
    for seq_len in (128, 2048, 8192):
        corpus = opened(path, tokenizer, f"--training.seq_len={seq_len}")
        loader, steps = corpus.train_loader(global_batch_size=32, dp_rank=0, dp_size=1), 1000
        _, cpu = timed(
            partial(
                lambda each, count: all(next(each).inputs.size for _ in range(count)), loader, steps
            )
        )
        loader.close()
        print(f"  seq_len {seq_len:<5}{steps * 32 * seq_len / cpu / 1e6:6.1f} million tokens")
    print("Start-up with a token file:")
    for gigabytes in (0.02, 2):
        path = folder / f"sparse_{gigabytes}.npy"
        np.lib.format.open_memmap(path, "w+", np.uint32, (int(gigabytes * 1e9) // 4,))
        start = time.perf_counter()
        peak, first = peak_megabytes(path, "bytes"), time.perf_counter() - start
        later = min(timed(partial(opened, path, tokenizer))[0] for _ in range(5))
        print(
            f"  {gigabytes:4} GB: first process {first:.1f} s and {peak:.0f} MB, "
            f"later opens {later * 1000:.1f} ms"
        )


def id_columns(folder: Path) -> None:
    ids = np.random.default_rng(0).integers(50_000, size=(4000, 1000), dtype=np.int32)
    table = pyarrow.table({"input_ids": list(ids)})
    pyarrow.parquet.write_table(table, folder / "ids.parquet", row_group_size=1000)
    with pyarrow.ipc.new_stream(str(folder / "ids.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    lines = (f"{json.dumps({'input_ids': row})}\n" for row in ids.tolist())
    (folder / "ids.jsonl").write_text("".join(lines))
    print("The loader on input_ids read in place, at seq_len 4096, per second of CPU time:")
    for name in ("ids.parquet", "ids.arrow", "ids.jsonl"):
        corpus = opened(folder / name, load_tokenizer("bytes"), "--training.seq_len=4096")
        loader = corpus.train_loader(global_batch_size=8, dp_rank=0, dp_size=1)
        _, cpu = timed(partial(list, itertools.islice(loader, 50)))
        loader.close()
        print(f"  {name:12}{50 * 8 * 4096 / cpu / 1e6:6.1f} million tokens")


def main() -> None:
    parts = {
        each.__name__: each
        for each in (tokenizing, conversations, packing, token_files, id_columns)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="the one to run (default: all)")
    chosen = parser.parse_args().part
    with tempfile.TemporaryDirectory() as scratch:
        for name in [chosen] if chosen else parts:
            parts[name](Path(scratch))
