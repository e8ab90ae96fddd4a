"""The command line's own speed."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.helpers import made_up, support


def cost(*argv: object) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    # A child's peak counts from its parent's size, so a small process stands between us and it.
    measure = (
        "import os, sys, time; began = time.perf_counter()\n"
        "_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)\n"
        "print(time.perf_counter() - began, usage.ru_maxrss, file=sys.stderr); sys.exit(bool(status))"
    )
    command = [sys.executable, "-S", "-c", measure, *map(str, argv)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    seconds, kibibytes = done.stderr.split()[-2:]
    return float(seconds), int(kibibytes) * 1024 / 1e6


def scale() -> Iterator[str]:
    """10,000 points against 1,000, in 10 jobs; the median of 3."""
    one = support.rehearse()
    for points in (1000, 10_000):
        support.copies_of(one, points, Path(f"run-{points}").resolve())
        support.sweep_of(points).to_yaml(f"{points}.yaml")
    for command, argument in (("plan", "{}.yaml"), ("status", "run-{}"), ("results", "run-{}")):
        for form in ([], ["--json"]):
            small, large = (
                sorted(cost("slurm-bench", command, argument.format(points), *form) for _ in range(3))[1]
                for points in (1000, 10_000)
            )
            yield (
                f"{' '.join([command, *form])}: {large[0]:.2f} s against {small[0]:.2f} s "
                f"({large[0] / small[0]:.1f}x); "
                f"{large[1]:.0f} MB against {small[1]:.0f} MB ({large[1] / small[1]:.1f}x)"
            )


def history() -> Iterator[str]:
    """`history` over 365 runs against 36, of 6 points each and with one change; the median of 3."""
    folders = [made_up.nights(f"nights-{count}", count, slower_from=count // 2) for count in (36, 365)]
    small, large = (sorted(cost("slurm-bench", "history", folder) for _ in range(3))[1] for folder in folders)
    yield f"{large[0]:.2f} s against {small[0]:.2f} s ({large[0] / small[0]:.1f}x)"


def help_() -> Iterator[str]:
    """`slurm-bench --help` against importing pydantic, yaml and rich; the median of 21."""
    commands = (["slurm-bench", "--help"], [sys.executable, "-c", "import pydantic, yaml, rich"])
    rounds = [[cost(*command)[0] for command in commands] for _ in range(21)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    yield f"{ours * 1000:.0f} ms against {theirs * 1000:.0f} ms ({ours / theirs:.2f}x)"
