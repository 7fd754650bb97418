"""`titanlite export`: write a checkpoint as a Hugging Face model."""

from pathlib import Path

from titanlite.cli import plain_parser
from titanlite.errors import ConfigError


def main(argv: list[str]) -> None:
    parser = plain_parser("export")
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a step's folder, or a run's folder for its newest"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the run's checkpoint.export_dtype",
    )
    parser.add_argument(
        "--tokenizer", metavar="PATH", help="for a run on token files that named none"
    )
    options = parser.parse_args(argv)

    from titanlite.checkpoint.store import find_checkpoint
    from titanlite.huggingface.export import export

    if (saved := find_checkpoint(options.checkpoint)) is None:
        raise ConfigError(
            f'"{options.checkpoint}" holds no checkpoint. Give a step\'s folder, or the job.dump_folder of a run with '
            "checkpoint.enable."
        )
    export(
        saved,
        options.out.expanduser(),
        options.dtype or saved.config.checkpoint.export_dtype,
        options.tokenizer,
    )
