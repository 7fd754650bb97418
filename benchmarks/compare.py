"""This benchmark compares titanlite with torchtitan 0.2.2, on the same torch.

python scripts/benchmark.py [TABLE ...]             measures, on this machine's CPU or GPUs
python scripts/benchmark.py --modelled [TABLE ...]  models an H100, and needs no GPU

TABLE:SETTING picks one setting of a table. Config flags after `--` go to titanlite alone.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks import measured, modelled
from benchmarks.markdown import print_header
from benchmarks.processes import ROOT
from benchmarks.tables import MEASURED_BY_DEFAULT, MODELLED_BY_DEFAULT, TABLES, Table, Work

RERUN = {"both": ["ours", "peer"], "ours": ["ours"], "peer": ["peer"], "none": []}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def parse(argv: list[str]) -> argparse.Namespace:
    listing = [f"{k}: {table.title} ({', '.join(table.settings)})" for k, table in TABLES.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n  ".join(["tables, and their settings:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="default: those in the docs")
    parser.add_argument("--modelled", action="store_true", help="run on the stand-in CUDA driver")
    parser.add_argument("--layers", type=positive, help="change the models' depth")

    group = parser.add_argument_group("measured runs")
    for_measured = [
        group.add_argument("--rounds", type=positive, default=5, help="runs of each (default 5)"),
        group.add_argument("--toy", action="store_true", help="try GPU tables on a CPU, tiny"),
        group.add_argument("--wheels", type=Path, help="install torchtitan from this folder"),
        group.add_argument(
            "--peer", type=Path, default=ROOT / ".cache" / "peer", help="torchtitan's environment"
        ),
    ]
    group = parser.add_argument_group("modelled runs")
    for_modelled = [
        group.add_argument(
            "--rerun", choices=RERUN, default="both", help="the rest reuse their stored results"
        ),
        group.add_argument(
            "--kernels", type=positive, default=0, metavar="N", help="list the N costliest kernels"
        ),
    ]

    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:end])
    options.own_flags = argv[end + 1 :]
    for each in for_measured if options.modelled else for_modelled:
        if getattr(options, each.dest) != each.default:
            relation = "does not go with" if options.modelled else "needs"
            parser.error(f"--{each.dest} {relation} --modelled")
    return options


def choose(names: list[str], *, for_model: bool) -> dict[str, Table]:
    """Look up each TABLE or TABLE:SETTING."""
    chosen: dict[str, Table] = {}
    for each in names or (MODELLED_BY_DEFAULT if for_model else MEASURED_BY_DEFAULT):
        name, _, setting = each.partition(":")
        if not (table := TABLES.get(name)):
            sys.exit(f"{name} is not a table. Use {', '.join(TABLES)}.")
        if setting and setting not in table.settings:
            sys.exit(f"{name} has no setting {setting}. Use {', '.join(table.settings)}.")
        if for_model and table.first.device == "cpu":
            sys.exit(f"{name} runs on a CPU, so it is measured. Leave out --modelled.")
        wanted = [setting] if setting else list(table.settings)
        if for_model and table.with_peer:  # the later settings only add work, so they cannot win
            wanted = wanted[:1]
        earlier = chosen[name].settings if name in chosen else {}
        chosen[name] = replace(table, settings=earlier | {k: table.settings[k] for k in wanted})
    return chosen


def _changed(tables: dict[str, Table], change: Callable[[Work], Work]) -> dict[str, Table]:
    return {
        name: replace(table, settings={k: change(work) for k, work in table.settings.items()})
        for name, table in tables.items()
    }


def main() -> None:
    options = parse(sys.argv[1:])
    tables = choose(options.tables, for_model=options.modelled)
    if options.toy:
        print("The sizes are tiny, so these figures say nothing about speed.")
        tables = _changed(tables, Work.as_toy)
    if options.layers:
        print(f"Every model has {options.layers} layers, whatever its table says.")
        tables = _changed(tables, lambda work: work.with_layers(options.layers))
    if options.own_flags:
        print(f"titanlite also runs with `{' '.join(options.own_flags)}`.")
        tables = _changed(tables, lambda work: work.with_own_flags(*options.own_flags))
    print("Where a cell has two figures, they are titanlite's / torchtitan's.\n")
    if options.modelled:
        modelled.report(tables, RERUN[options.rerun], options.kernels)
    else:
        _measure(tables, options)


def _measure(tables: dict[str, Table], options: argparse.Namespace) -> None:
    for name, table in tables.items():
        # Without a GPU, torchtitan can run neither compiled float8 nor FSDP.
        if options.toy and (table.first.float8 or table.first.ranks > 1):
            tables[name] = replace(table, with_peer=False)
    pythons = {"ours": sys.executable}
    if any(each.with_peer for each in tables.values()):
        pythons["peer"] = measured.install_peer(options.peer, options.wheels)
    print_header(*measured.COLUMNS)
    for name, table in tables.items():
        measured.print_rows(name, table, measured.measure(table, pythons, options.rounds))
