import os
import platform
import sys
import tempfile

import psutil

from scripts.benchmarks import (
    allocation,
    client,
    commands,
    explain,
    fit,
    key,
    large_files,
    read_ahead,
    search,
    search_jobs,
)

BENCHMARKS = {
    work.__name__.rstrip("_").replace("_", "-"): work
    for work in (
        search.search,
        search_jobs.search_jobs,
        fit.fit,
        explain.explain,
        allocation.idle,
        allocation.crash,
        allocation.submit,
        read_ahead.read_ahead,
        read_ahead.read_ahead_vllm,
        client.chunks,
        client.streams,
        client.accuracy,
        client.memory,
        client.telemetry,
        key.key,
        large_files.files,
        commands.scale,
        commands.history,
        commands.help_,
    )
}


def main(names: list[str]) -> None:
    if set(names) - set(BENCHMARKS):
        sys.exit(f"Choose from: {' '.join(BENCHMARKS)}")
    memory = psutil.virtual_memory().total / 2**30
    print(f"{os.cpu_count()} cores ({platform.machine()}), {memory:.0f} GiB, Python {platform.python_version()}")
    os.environ["PYTHONPATH"] = os.getcwd()
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["HOME"] = folder
            print(f"\n{name}: {BENCHMARKS[name].__doc__}")
            for line in BENCHMARKS[name]():
                print(f"  {line}", flush=True)


main(sys.argv[1:])
