"""Compares two dump folders, file by file, as their readers would see them.

The soak and the tests use it to hold a run that was stopped against one that was not. It leaves out
only what cannot repeat: speeds, memory, the times in names, and the layout of the last launch.
"""

import json
import logging
import math
import re
import struct
import tomllib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.distributed import checkpoint as dcp

TIMED = re.compile(r"tps|tflops|mfu|memory.*|time_metrics/.*|throughput.*")
LAYOUT = re.compile(r"parallelism|async_mode|local_batch_size")
TIMESTAMP = re.compile(r"\d{8}-\d{6}-\d{6}")


def contents(folder: Path) -> dict[str, Any]:
    """Read everything in a dump folder. It is keyed by path, with each timestamp as TIME."""
    found: dict[str, Any] = {}
    for path in sorted(folder.iterdir()):
        name = TIMESTAMP.sub("TIME", path.name)
        while name in found:
            name += " again"
        found[name] = _read(path)
    return found


def differences(ours: Any, theirs: Any, where: str = "") -> Iterator[tuple[str, float]]:
    """Yield each place that differs, and by how much: infinitely, unless it holds numbers."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in sorted(ours.keys() | theirs.keys()):
            if key in ours and key in theirs:
                yield from differences(ours[key], theirs[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is {'extra' if key in ours else 'missing'}", math.inf
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        yield from differences(dict(enumerate(ours)), dict(enumerate(theirs)), where)
    elif isinstance(ours, torch.Tensor) and ours.shape == theirs.shape:
        if not torch.equal(ours, theirs):
            yield where, (ours - theirs).abs().max().item()
    elif isinstance(ours, float) and isinstance(theirs, float):
        if ours != theirs:
            yield where, abs(ours - theirs) / max(1, abs(theirs))
    elif isinstance(ours, torch.Tensor) or ours != theirs:
        yield f"{where}: {str(ours)[:200]} against {str(theirs)[:200]}", math.inf


def _read(path: Path) -> Any:
    if (path / ".metadata").exists():
        return _checkpoint(path)
    if any(path.glob("events.out.tfevents.*")):
        return tensorboard_values(path)
    if path.name == "wandb":
        return wandb_runs(path)
    if path.is_dir():
        return contents(path)
    if path.name == "clock.ndjson":
        return "present"
    if path.suffix == ".jsonl":
        return [_untimed(json.loads(line)) for line in path.read_text().splitlines()]
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".toml":
        sections = tomllib.loads(path.read_text()).items()
        return {name: _without(LAYOUT, keys) for name, keys in sections if not LAYOUT.match(name)}
    if path.name in (".titanlite-lock", "wandb_run.json") or path.name.endswith("trace.json"):
        return "present"  # these hold a process's id, a random id, and timings
    return TIMESTAMP.sub("TIME", path.read_text(errors="replace"))


def _checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint's tensors through torch, since its shard files depend on the layout."""
    reader = dcp.FileSystemReader(path)
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in stored.items()}
    with warnings.catch_warnings(action="ignore"):  # that this is a single process
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    shards = re.compile(r".*\.distcp|\.metadata|titanlite\.json")
    files = {each.name: _read(each) for each in path.iterdir() if not shards.fullmatch(each.name)}
    # A stop may save a step before it validates, and the next launch then validates first.
    if "records.json" in files:
        step = json.loads(files["state.json"])["step"]
        rows = files["metrics.jsonl"]
        files["metrics.jsonl"] = [
            row for row in rows if row["step"] < step or "val_loss" not in row
        ]
        files["records.json"] = "present"
    return files | tensors


def tensorboard_values(folder: Path) -> dict[str, list[list[Any]]]:
    """Return the [step, value] pairs that TensorBoard shows for each tag."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each purge
    events, shown = EventAccumulator(str(folder), {"tensors": 0}).Reload(), defaultdict(list)
    for tag in events.Tags()["tensors"]:
        for event in events.Tensors(tag):
            (value,) = event.tensor_proto.float_val or event.tensor_proto.string_val
            shown[tag].append([event.step, None if _varies(tag) else value])
    return dict(shown)


def wandb_runs(folder: Path) -> list[list[dict[str, Any]]]:
    """Return the rows of each offline W&B run, in the order in which the runs began."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    runs = defaultdict(list)
    for file in sorted(folder.glob("offline-run-*/run-*.wandb")):
        for data in _wandb_records(file.read_bytes()):
            items = Record.FromString(data).history.item
            row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
            if row:
                runs[file.name].append(_untimed(_without(re.compile("_"), row)))
    return list(runs.values())


def _wandb_records(content: bytes) -> Iterator[bytes]:
    """Split LevelDB's log format: blocks of 32 KiB, whose fragments each have a 7-byte header."""
    at, record = 7, b""
    while at < len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", content, at + 4)
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield record
            record = b""


def _varies(name: str) -> bool:
    # The worst rank's loss depends on how the batch is shared out.
    return bool(TIMED.fullmatch(name)) or name.endswith("global_max_loss")


def _untimed(row: dict[str, Any]) -> dict[str, Any]:
    return {name: None if _varies(name) else value for name, value in row.items()}


def _without(pattern: re.Pattern[str], table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not pattern.match(key)}
