"""This check holds the modelled times against a real GPU's profile, kernel by kernel.

python -m benchmarks.profile_check [TABLE ...] [--toy]

It runs titanlite under the same meter as the stand-in does, and under torch's profiler as well.
It exits with 1 if the model is too far off, in which case benchmarks/pricing.py needs other rates.
"""

import argparse
import bisect
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.markdown import print_header, print_row
from benchmarks.pricing import FLOPS_PER_SECOND, Kernel, grouped, milliseconds
from benchmarks.processes import worker_arguments, worker_variables
from benchmarks.tables import TABLES, Work

LABEL = "metered call "  # in a trace, it is followed by the call's index among the meter's kernels
STEP_TOLERANCE = 1.15  # the factor by which the whole step may be off, either way
KERNEL_TOLERANCE = 1.5  # the same for each kernel that matters
SHARE_THAT_MATTERS = 0.02  # of the step, either modelled or measured
LISTED_SHARE = 0.002

# Each call, as the meter describes it, is paired with the milliseconds that it really took.
Timed = list[tuple[Kernel, float]]


def device_times(events: list[dict[str, Any]], *, on_gpu: bool) -> dict[int | None, list[float]]:
    """Find the milliseconds of each launch in a Chrome trace, by the index of the metered call.

    A kernel runs long after the call that launched it. It shares a correlation id with the launch
    on the host, and that lies inside the call. Launches outside any call get the index None.
    """
    calls = sorted(
        (each["ts"], each["dur"], int(each["name"].removeprefix(LABEL)))
        for each in events
        if each.get("cat") == "cpu_op" and each["name"].startswith(LABEL)
    )
    if not on_gpu:  # a CPU does the work inside the call
        return {index: [duration / 1e3] for _, duration, index in calls}

    call_of: dict[int, int] = {}
    for each in events:
        if each.get("cat") in ("cuda_runtime", "cuda_driver"):
            position = bisect.bisect(calls, each["ts"], key=lambda call: call[0])
            start, duration, index = calls[position - 1]
            if start <= each["ts"] <= start + duration:
                call_of[each["args"]["correlation"]] = index
    times = defaultdict(list)
    for each in events:
        if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            times[call_of.get(each["args"]["correlation"])].append(each["dur"] / 1e3)
    return times


def pair_up(kernels: list[Kernel], times: dict[int | None, list[float]]) -> Timed:
    """Pair the calls with their times. Calls that launched nothing, such as views, drop out."""
    unseen = Kernel("aten", "launches that the meter missed", bytes=0, launches=0)
    return [
        (unseen if index is None else replace(kernels[index], launches=len(each)), sum(each))
        for index, each in times.items()
    ]


def compare(timed: Timed) -> list[str]:
    """Print the model beside the measurement, and return the names of what is too far off."""
    if not timed:
        sys.exit("The profile holds no kernels. The profiler may not be allowed to use CUPTI.")
    kernels, measured = [kernel for kernel, _ in timed], sum(time for _, time in timed)
    by_name, by_kind = defaultdict[str, float](float), defaultdict[str, float](float)
    for kernel, time in timed:
        by_name[kernel.name] += time
        by_kind[kernel.kind] += time

    misses = []
    print_header("kernel", "modelled ms", "measured ms", "verdict")
    rows = [
        (name, milliseconds(group), by_name[name], KERNEL_TOLERANCE)
        for name, group in grouped(kernels, lambda each: each.name).items()
    ]
    for name, modelled, real, factor in [
        *rows,
        ("the whole step", milliseconds(kernels), measured, STEP_TOLERANCE),
    ]:
        share = max(modelled, real) / measured
        if missed := share >= SHARE_THAT_MATTERS and not real / factor <= modelled <= real * factor:
            misses.append(name)
        if share >= LISTED_SHARE:
            print_row(name, f"{modelled:.2f}", f"{real:.2f}", "OFF" if missed else "")

    print("\nThese are the rates that the device reached, to compare with those assumed.\n")
    print_header("kind", "rate")
    for kind, group in grouped(kernels, lambda each: each.kind).items():
        arithmetic = kind in FLOPS_PER_SECOND
        tera = sum(each.flops if arithmetic else each.bytes for each in group) / 1e12
        print_row(kind, f"{tera / by_kind[kind] * 1e3:.4g} {'TFLOP' if arithmetic else 'TB'}/s")
    return misses


def profile(work: Work) -> Timed:
    """Run the work in a fresh process, and return its last step's kernels."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        command = [sys.executable, *worker_arguments("ours", "profile", work, file)]
        variables = worker_variables()
        if work.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if status := subprocess.run(command, env=variables).returncode:
            sys.exit(status)
        result = json.loads(file.read_text())
    print(f"\nThe model is of an H100 SXM, and the measurement is from: {result['device']}.\n")
    return pair_up([Kernel(**each) for each in result["kernels"]], dict(result["times"]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = ["llama3-8b-bf16", "llama3-8b-float8-head"]
    parser.add_argument("tables", nargs="*", metavar="TABLE", default=default)
    parser.add_argument("--toy", action="store_true", help="tiny sizes on a CPU, with no verdict")
    options, misses = parser.parse_args(), []
    known = [
        k for k, each in TABLES.items() if (each.first.device, each.first.ranks) == ("cuda", 1)
    ]
    if unknown := set(options.tables) - set(known):
        parser.error(f"{unknown.pop()} is not a table for one GPU. Use {', '.join(known)}.")
    for name in options.tables:
        print(f"\n## {name}: {TABLES[name].title}\n", flush=True)
        work = TABLES[name].first
        timed = profile(work.as_toy() if options.toy else work)
        misses += [f"{name}: {each}" for each in compare(timed)]
    if misses and not options.toy:
        sys.exit("\n  ".join(["The model is too far from the measurement in:", *misses]))


if __name__ == "__main__":
    main()
