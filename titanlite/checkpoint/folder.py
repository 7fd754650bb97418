"""Changes to the checkpoint folder, which rank 0 alone makes. Each takes effect in one rename, so a kill is safe."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from titanlite.checkpoint.store import FORMAT, MANIFEST, numbered, open_checkpoint
from titanlite.errors import ConfigError
from titanlite.log import logger

PARTIAL = ".titanlite-partial-"  # being written, or being deleted


@contextlib.contextmanager
def claimed(folder: Path, key: str) -> Iterator[None]:
    """Keeps other jobs out. The system drops the lock when this process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".titanlite-lock").open("a+")
    except OSError as error:
        raise ConfigError(
            f'{key} = "{folder}" cannot be written: {error}. Choose another.'
        ) from None
    with file:
        try:
            fcntl.lockf(
                file, fcntl.LOCK_EX | fcntl.LOCK_NB
            )  # unlike flock, a forked helper does not keep it alive
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise ConfigError(
                    f'{key} = "{folder}" is in use by another job ({file.read()}). End that job, or use another folder.'
                ) from None
            logger.warning(
                "%s cannot be locked (%s), so nothing keeps a second job out of it.", folder, error
            )
        for leftover in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        file.truncate(0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def seal(partial: Path, shards: dict[str, int], files: dict[str, bytes]) -> None:
    """Adds the small files and the manifest to the ranks' shards, whose sizes are given, and checks the whole."""
    listed: dict[str, dict[str, int]] = {name: {"bytes": size} for name, size in shards.items()}
    listed |= {
        name: {"bytes": len(content), "crc32": zlib.crc32(content)}
        for name, content in files.items()
    }
    manifest = json.dumps({"format": FORMAT, "files": listed}, indent=1).encode()
    for name, content in (files | {MANIFEST: manifest}).items():
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).write_bytes(content)
        sync(partial / name)
        sync((partial / name).parent)
    if missing := [name for name in shards if not (partial / name).exists()]:
        raise OSError(f"rank 0 cannot see {missing[0]}; every host must share this folder")
    open_checkpoint(partial)


def publish(partial: Path, path: Path) -> None:
    partial.rename(path)
    sync(path.parent)


def set_aside(folder: Path, after_step: int, into: str) -> None:
    """A run that went back leaves its later checkpoints, damaged or not, where no resume takes them for its own."""
    for step, path in numbered(folder, "step|weights|hf"):
        if step > after_step:
            (folder / into).mkdir(exist_ok=True)
            logger.warning(
                "Moving %s, which this run does not continue, to %s.", path.name, folder / into
            )
            path.rename(folder / into / path.name)


def retain(folder: Path, count: int) -> None:
    """Of the checkpoints that open and hold only what titanlite wrote, the newest `count` stay."""
    for path in [path for _, path in numbered(folder) if _is_ours(path)][count:]:
        try:
            shutil.rmtree(path.rename(folder / f"{PARTIAL}{path.name}"))
        except OSError as error:
            logger.warning("The old checkpoint %s could not be removed: %s", path, error)


def _is_ours(path: Path) -> bool:
    try:
        open_checkpoint(path)
    except ConfigError:
        return False
    ours = {MANIFEST, *json.loads((path / MANIFEST).read_bytes())["files"]}
    return not path.is_symlink() and all(
        each.relative_to(path).as_posix() in ours for each in path.rglob("*") if not each.is_dir()
    )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
