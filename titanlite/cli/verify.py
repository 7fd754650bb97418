"""`titanlite verify`: check a layout against one process."""

from titanlite.cli import command_parser, with_model
from titanlite.config import load_config
from titanlite.errors import ConfigError, RunError
from titanlite.parallel.layout import resolve_layout
from titanlite.verify.shrink import shrink


def main(argv: list[str]) -> None:
    parser = command_parser("verify")
    parser.add_argument(
        "--world-size",
        type=int,
        required=True,
        metavar="N",
        help="the ranks that the job will have",
    )
    options, flags = parser.parse_known_args(argv)
    if options.world_size < 1:
        raise ConfigError(f"--world-size {options.world_size} must be at least 1.")
    config, shape = with_model(load_config(flags))
    layout = resolve_layout(config, shape, options.world_size)
    small, ranks = shrink(config, shape, layout)
    print(f"The job is {layout}, with {shape.parameters:,} parameters.", flush=True)

    from titanlite.verify.report import verify

    if not verify(small, ranks):
        raise RunError(
            "FAILED: this layout does not train the same model as one process. Do not launch it."
        )
    print("\nPASSED: this layout trains the same model as one process.")
