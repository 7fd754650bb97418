"""`titanlite verify` checks a job in its layout against one process and plain torch."""

from titanlite.cli import command_parser, with_masking, with_model
from titanlite.config import load_config
from titanlite.config.length import with_steps
from titanlite.errors import ConfigError, RunError
from titanlite.parallel.layout import resolve_layout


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
    config, conversations = with_masking(load_config(flags))
    config, shape = with_model(config)

    import torch

    from titanlite.build import external_optimizer, policy_for
    from titanlite.verify.report import verify
    from titanlite.verify.shrink import shrink

    layout = resolve_layout(config, shape, options.world_size)
    config = with_steps(config, layout.global_batch)
    policy = policy_for(config, shape, layout, torch.device("cpu"))
    external_optimizer(config, policy)
    print(f"The job is {layout}, with {policy.inventory.count():,} parameters.", flush=True)
    if not verify(*shrink(config, policy), conversations):
        raise RunError(
            "FAILED: this job is not shown to train the model rightly. Do not launch it."
        )
    print("\nPASSED: this layout trains the same model as one process.")
