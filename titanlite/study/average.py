"""Writes the mean of several checkpoints' weights as a checkpoint of its own.

The result has weights and no optimizer state, as a run's weights-N has. All else comes from the
checkpoint that has seen the most tokens: the config, the step, the data position, the tokenizer,
the chat template, and what an export gives back of the Hugging Face model that the run began from.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from titanlite.checkpoint.format import MANIFEST, SHARD_SUFFIX, Saved, seal
from titanlite.checkpoint.location import LocalPath, Location
from titanlite.data.chat_template import Templates, templates_in
from titanlite.errors import ConfigError, RunError, show
from titanlite.huggingface.chat import taught_templates
from titanlite.huggingface.output_folder import output_folder
from titanlite.log import logger
from titanlite.metrics.history import History
from titanlite.metrics.lineage import Lineage
from titanlite.shims import dcp
from titanlite.study.mean import Likeness, mean_pieces, piece_rows

SHARD_BYTES = 2 << 30  # a bucket limits an object's size, and a failed upload is repeated whole
UNRELATED = 0.1  # runs from different initial weights have a cosine near 0
Sizes = dict[str, torch.Size]


def average(sources: Sequence[Saved], out: Location) -> None:
    """Write the mean to the new or empty folder `out`, whole or not at all."""
    _refuse_duplicates(sources)
    if problems := [each for other in sources[1:] if (each := _mismatch(sources[0], other))]:
        raise ConfigError(*problems)
    latest = max(sources, key=_all_tokens)
    for other in sources:
        if (templates := _templates(other)) and templates != _templates(latest):
            logger.warning(
                "The chat template of %s is not kept, since the mean takes that of %s. To give it "
                "another, set data.chat_template in a run that starts from it.",
                other.path,
                latest.path,
            )
    likeness = Likeness(len(sources))
    with _new_folder(out) as folder:
        listed = "".join(f"\n  {each.path}" for each in sources)
        logger.info("Averaging %d checkpoints:%s", len(sources), listed)
        shards, metadata = _write_weights(sources, folder, likeness)
        files = _small_files(latest, sources) | {".metadata": metadata}
        (folder / MANIFEST).write(seal(folder, shards, files))
    if likeness.cosine < UNRELATED:
        logger.warning(
            "These checkpoints' weights are unrelated: the cosine between them is %.2f. The mean "
            "is of use only for checkpoints of one run, or of branches of one run.",
            likeness.cosine,
        )
    logger.info("Wrote the mean to %s, with the settings and the step of %s.", out, latest.path)


def _all_tokens(saved: Saved) -> int:
    """Count the tokens that the weights have seen. A fine-tuning run's own count starts at 0."""
    line = Lineage.of_child(saved, continued=False).ancestors or []
    return sum(each.tokens_seen for each in line if not each.continued)


def _templates(saved: Saved) -> Templates:
    source = saved.files("source")
    brought = templates_in(saved.files("tokenizer")) or templates_in(source)
    return taught_templates(source, str(saved.path)) or brought


def _refuse_duplicates(sources: Sequence[Saved]) -> None:
    """Compare the weights' checksums, so that a copy or another spelling of a path is found too."""
    seen: dict[object, Saved] = {}
    for saved in sources:
        places = saved.metadata.storage_data.items()
        sums = [(at.fqn, at.offset, it.crc32) for at, it in places if at.fqn.startswith("model.")]
        if (first := seen.setdefault((saved.step, frozenset(sums)), saved)) is not saved:
            raise ConfigError(
                f"{saved.path} is the same checkpoint as {first.path}, and would count twice. "
                "Name each one once. A run's folder stands for its newest checkpoint."
            )


def _mismatch(first: Saved, other: Saved) -> str | None:
    """Say why the two checkpoints' weights do not mean the same, if they do not."""
    ours, theirs = _model_settings(first), _model_settings(other)
    differences = [
        f"{key} is {show(theirs[key])}, not {show(value)}"
        for key, value in ours.items()
        if theirs[key] != value
    ]
    if first.state["tokenizer"] != other.state["tokenizer"]:
        differences.append("it has another tokenizer, so its ids stand for other tokens")
    if not differences:  # a user's block may have changed under the same name
        wanted, held = _sizes(first), _sizes(other)
        for name in sorted({name for name, _ in wanted.items() ^ held.items()})[:3]:
            was, now = (list(each[name]) if name in each else "absent" for each in (wanted, held))
            differences.append(f"{name} is {now}, not {was}")
    if not differences:
        return None
    return (
        f"{other.path} cannot be averaged with {first.path}: {'; '.join(differences)}. Name only "
        "checkpoints of one model."
    )


def _model_settings(saved: Saved) -> dict[str, Any]:
    code = {"block": saved.config.model.block, "converters": saved.config.model.converters}
    return {f"model.{key}": each for key, each in (dataclasses.asdict(saved.shape) | code).items()}


def _sizes(saved: Saved) -> Sizes:
    """Return the weights' sizes. Format 1 stores a scalar with no dimension, and we with one."""
    return {name: size or torch.Size([1]) for name, size in saved.sizes("model").items()}


@contextlib.contextmanager
def _new_folder(out: Location) -> Iterator[Location]:
    """Yield where to write. A bucket has no renames, so there the manifest marks the end."""
    if isinstance(out, LocalPath):
        try:
            with output_folder(out.path, last=MANIFEST) as folder:
                yield LocalPath(folder)
        except OSError as error:
            raise ConfigError(
                f"{out} cannot be written ({error}). Free some space, or choose another folder."
            ) from None
        return
    if out.entries() or out.exists():
        raise ConfigError(f"{out} exists and is not an empty folder. Remove it, or name another.")
    try:
        yield out
    except BaseException:
        with contextlib.suppress(OSError, RunError):
            out.delete()
        raise


def _write_weights(
    sources: Sequence[Saved], folder: Location, likeness: Likeness
) -> tuple[dict[str, int], bytes]:
    """Write the shard files, and return their sizes and the content of .metadata."""
    sizes = {f"model.{name}": size for name, size in sorted(_sizes(sources[0]).items())}
    described = {name: dcp.split_by_rows(size, piece_rows(size)) for name, size in sizes.items()}

    def pieces(names: list[str]) -> Iterator[tuple[MetadataIndex, Tensor]]:
        for name in names:
            means = mean_pieces(sources, name, sizes[name], likeness)
            for number, place in enumerate(described[name].chunks):
                yield MetadataIndex(name, place.offsets, number), next(means)
            means.close()

    def write(shard: str, names: list[str], file: IO[bytes]) -> tuple[dcp.Places, int]:
        return dcp.write_pieces(file, shard, pieces(names)), file.tell()

    places: dcp.Places = {}
    shards, groups = {}, _in_shards(sizes)
    for number, names in enumerate(groups):
        shard = f"__0_{number}{SHARD_SUFFIX}"
        written, shards[shard] = (folder / shard).fill(partial(write, shard, names))
        places |= written
        if groups[1:]:
            logger.info("Wrote %d of %d files.", number + 1, len(groups))
    return shards, dcp.dump_metadata(Metadata(dict(described)), places)


def _in_shards(sizes: Sizes) -> list[list[str]]:
    groups: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if 4 * size.numel() > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(name)
        room -= 4 * size.numel()
    return groups


def _small_files(latest: Saved, sources: Sequence[Saved]) -> dict[str, bytes]:
    """Return the latest checkpoint's files. Its metrics are not the mean's, but its ancestor's."""
    state = latest.state | {"weights_only": True, "averaged": [str(each.path) for each in sources]}
    history = History(latest.step, lineage=Lineage.of_child(latest, continued=True))
    return latest.contents | history.files() | {"state.json": json.dumps(state, indent=1).encode()}
