"""`titanlite average` writes the mean of several checkpoints' weights."""

from typing import TYPE_CHECKING

from titanlite.cli import plain_parser
from titanlite.errors import ConfigError

if TYPE_CHECKING:
    from titanlite.checkpoint.format import Saved


def main(argv: list[str]) -> None:
    parser = plain_parser("average")
    parser.add_argument(
        "checkpoints",
        metavar="CHECKPOINT",
        nargs="+",
        help="a step's folder, or a run's folder for its newest checkpoint alone; a path or a URL",
    )
    parser.add_argument(
        "--out", metavar="FOLDER", required=True, help="a new or empty folder, or the URL of one"
    )
    parser.add_argument(
        "--last", metavar="N", type=int, help="take the newest N checkpoints of each run's folder"
    )
    options = parser.parse_intermixed_args(argv)
    if not options.out:
        raise ConfigError('--out "" is not a folder. Name a new or empty one.')
    if options.last is not None and options.last < 1:
        raise ConfigError(f"--last {options.last} takes no checkpoint. Give 1 or more.")

    from titanlite.checkpoint.location import locate
    from titanlite.study.average import average

    sources = [each for name in options.checkpoints for each in _open(name, options.last)]
    if len(sources) < 2:
        raise ConfigError(
            f"An average needs two checkpoints or more, and this is one: {sources[0].path}. A "
            "run's folder stands for its newest checkpoint. To take its newest N, add --last N."
        )
    average(sources, locate(options.out))


def _open(name: str, last: int | None) -> list["Saved"]:
    """Open the checkpoints that an argument stands for, oldest first.

    A damaged one is refused and not passed over, since the mean would then be another one.
    """
    from titanlite.checkpoint.format import MANIFEST, open_checkpoint
    from titanlite.checkpoint.location import locate
    from titanlite.checkpoint.store import numbered

    place = locate(name)
    if (place / MANIFEST).exists() or (place / ".metadata").exists():
        if last:
            raise ConfigError(f"--last takes runs' folders, and {place} is one checkpoint.")
        return [open_checkpoint(place)]
    found = numbered(place) or numbered(place / "checkpoint")
    if not found:
        fault = "holds no checkpoint" if place.exists() else "does not exist"
        raise ConfigError(
            f'"{name}" {fault}. Give a step\'s folder, or the job.dump_folder of a run with '
            "checkpoint.enable. A Hugging Face model cannot be averaged."
        )
    if last and last > len(found):
        raise ConfigError(f"--last {last} is more than the {len(found)} that {place} holds.")
    return [open_checkpoint(path) for _, path in reversed(found[: last or 1])]
