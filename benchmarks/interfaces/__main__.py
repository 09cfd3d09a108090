"""Each feature's time on each interface that has it, at three sizes.

python -m benchmarks.interfaces [CASE ...] [--via INTERFACE ...]

A ratio is to the quickest interface at that size. Growth is the time for each unit at ten times the
usual size, over that at the usual size: 1 is linear, and 10 is quadratic.
"""

import argparse
import gc
import itertools
import tempfile
import time
from pathlib import Path

from benchmarks.harness.tables import markdown
from benchmarks.interfaces.cases import CASES
from benchmarks.interfaces.clients import INTERFACES
from benchmarks.interfaces.deployment import Deployment

_MOST_ROUNDS = 7


def measure(deployment, case, via, budget_s):
    """Each interface's best seconds at each size. They take turns until a size's time is up."""
    seconds = {}
    for name in via:  # which also starts and warms it
        if INTERFACES[name](deployment, case, case.bodies(case.sizes[0])) is not None:
            seconds[name] = []
    for size in case.sizes:
        runs, deadline = {name: [] for name in seconds}, time.monotonic() + budget_s
        least_rounds = 1 if size == case.sizes[-1] else 2
        for rounds in range(1, _MOST_ROUNDS + 1):
            for name, found in runs.items():
                gc.freeze()  # or one interface would pay for a collection of PyTorch's objects
                found.append(INTERFACES[name](deployment, case, case.bodies(size)))
            if rounds >= least_rounds and time.monotonic() > deadline:
                break
        for name, found in runs.items():
            seconds[name].append(min(found))
    return seconds


def report(name, case, seconds):
    """Prints the case's table, and returns its row of the summary."""
    best = [min(column) for column in zip(*seconds.values(), strict=True)]
    growth = {via: large / usual / 10 for via, (_, usual, large) in seconds.items()}
    rows = [[name, *(f"{size} {case.unit}" for size in case.sizes), "Growth"]]
    for via, times in seconds.items():
        cells = [f"{s * 1e3:7.1f} ms {s / b:5.2f}x" for s, b in zip(times, best, strict=True)]
        rows.append([f"{via:18}", *cells, f"{growth[via]:.2f}"])
    print(markdown(rows), end="\n\n", flush=True)
    slowest = max(seconds, key=lambda via: seconds[via][2])
    return [
        name,
        f"{', '.join(map(str, case.sizes))} {case.unit}",
        ", ".join(f"{s * 1e3:.3g}" if s < 1 else f"{s * 1e3:.0f}" for s in best),
        f"{seconds[slowest][2] / best[2]:.2f}x, {slowest}",
        f"{max(growth.values()):.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--via", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--seconds", type=float, default=1, help="for repeating each size")
    args = parser.parse_args()
    summary = [["Case", "Sizes", "Quickest, ms", "Slowest at the largest size", "Most growth"]]
    for model, names in itertools.groupby(args.cases, lambda name: CASES[name].model):
        with (
            tempfile.TemporaryDirectory() as folder,
            Deployment(model(Path(folder)), Path(folder)) as deployment,
        ):
            for name in names:
                if seconds := measure(deployment, CASES[name], args.via, args.seconds):
                    summary.append(report(name, CASES[name], seconds))
    print(markdown(summary))


if __name__ == "__main__":
    main()
