"""titanlite against torchtitan 0.2.2: a fresh process for each run, in alternation, on the same torch.

python scripts/benchmark.py [TABLE ...]
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from timed.work import TABLES, Work, toy

HERE = Path(__file__).resolve().parent
Runs = list[dict[str, float]]  # empty if the work does not fit


def install_peer(folder: Path, wheels: Path | None) -> str:
    """Its own environment, which sees this one's packages, so that both trainers run on one torch."""
    python = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        venv.create(folder, clear=True)  # pip, too, is this one's
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        ours = [each for each in sys.path if each.endswith("-packages")]
        (packages / "shared.pth").write_text("\n".join(ours))
        source = ["--no-index", "--find-links", str(wheels)] if wheels else []
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *source, "torchtitan==0.2.2"], check=True
        )
        (folder / "installed").touch()
    return python


def run(python: str, trainer: str, work: Work) -> dict[str, float] | None:
    paths = filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    command = [python, "-m", f"timed.{trainer}", json.dumps(dataclasses.asdict(work))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    if "out of memory" in done.stderr.lower():
        return None
    sys.exit(f"{trainer} failed on {work}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")


def measure(
    pythons: dict[str, str], works: dict[str, Work], rounds: int
) -> dict[tuple[str, str], Runs]:
    results: dict[tuple[str, str], Runs] = {
        (trainer, name): [] for name in works for trainer in pythons
    }
    fitting = list(results)
    for _ in range(rounds):
        for trainer, name in list(fitting):
            if found := run(pythons[trainer], trainer, works[name]):
                results[trainer, name].append(found)
            else:
                fitting.remove((trainer, name))
        fitting.reverse()  # neither side always goes first
    if len({each["parameters"] for runs in results.values() for each in runs}) > 1:
        sys.exit(f"The trainers built different models: {results}")
    return results


def median(runs: Runs, key: str) -> float:
    return statistics.median(each[key] for each in runs)


def report(results: dict[tuple[str, str], Runs]) -> None:
    print("| trainer | setting | tokens/s | slowest to fastest | peak GiB |\n|---|---|---|---|---|")
    for (trainer, name), runs in results.items():
        speeds = [each["tps"] for each in runs]
        figures = "out of memory | |"
        if runs:
            figures = f"{median(runs, 'tps'):,.0f} | {min(speeds):,.0f} to {max(speeds):,.0f} | {median(runs, 'gib'):.2f}"
        print(f"| {trainer} | {name} | {figures} |")
    fitted = {key: runs for key, runs in results.items() if runs}
    best = {
        side: max(median(runs, "tps") for key, runs in fitted.items() if key[0] == side)
        for side, _ in fitted
    }
    if len(best) == 2:
        print(f"\nTokens/s over torchtitan, each at its best: {best['ours'] / best['peer']:.2f}")
    for (trainer, name), runs in fitted.items():
        if trainer == "ours" and ("peer", name) in fitted:
            print(
                f"Peak memory over torchtitan, {name}: {median(runs, 'gib') / median(fitted['peer', name], 'gib'):.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"{', '.join(TABLES)} (default: the CPU's two)"
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs of each setting (default 5)")
    parser.add_argument(
        "--wheels", type=Path, help="install torchtitan from this folder, with no network"
    )
    parser.add_argument(
        "--peer", type=Path, default=HERE.parent / ".cache" / "peer", help="its environment"
    )
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes, to try the GPU tables on a CPU"
    )
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"{unknown.pop()} is not a table. Use {', '.join(TABLES)}.")
    for name in options.tables or ["cpu-32k", "cpu-128k"]:
        table = TABLES[name]
        pythons = {"ours": sys.executable}
        # torchtitan has no compiled float8 without a GPU.
        if table.with_peer and not (options.toy and "float8" in name):
            pythons["peer"] = install_peer(options.peer, options.wheels)
        works = {
            setting: toy(work) if options.toy else work for setting, work in table.works.items()
        }
        print(f"\n## {name}: {table.title}{' (toy sizes)' * options.toy}\n", flush=True)
        report(measure(pythons, works, options.rounds))


if __name__ == "__main__":
    main()
