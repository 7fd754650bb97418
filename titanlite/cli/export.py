"""`titanlite export` writes a checkpoint as a Hugging Face model."""

import os
from pathlib import Path

from titanlite.cli import plain_parser
from titanlite.errors import ConfigError
from titanlite.storage import is_url


def main(argv: list[str]) -> None:
    parser = plain_parser("export")
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a step's folder, or a run's folder for its newest"
    )
    parser.add_argument("out", metavar="OUT", help="a new or empty local folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the run's checkpoint.export_dtype",
    )
    parser.add_argument(
        "--tokenizer", metavar="PATH", help="for a run on token files that named none"
    )
    parser.add_argument(
        "--as-plain",
        action="store_true",
        help="write a stock model: the run's block or converters changed no weight's meaning",
    )
    options = parser.parse_args(argv)
    if is_url(options.out) or not options.out:
        raise ConfigError(f'OUT = "{options.out}" is not a local folder. Name a new or empty one.')

    from titanlite.checkpoint.store import find_checkpoint
    from titanlite.huggingface.export import export

    if (saved := find_checkpoint(options.checkpoint)) is None:
        raise ConfigError(
            f'"{options.checkpoint}" holds no checkpoint. Give a step\'s folder, or the '
            "job.dump_folder of a run with checkpoint.enable."
        )
    dtype = options.dtype or saved.config.checkpoint.export_dtype
    export(saved, Path(os.path.expanduser(options.out)), dtype, options.tokenizer, options.as_plain)
