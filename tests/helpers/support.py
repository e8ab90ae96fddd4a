"""What the tests share: small recipes, the command line, and what a machine may lack."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common import files
from slurm_bench.run.store.writing import new_record, write_submission
from slurm_bench.spec.base import as_override
from slurm_bench.spec.parsing import merge

ROOT = Path(__file__).resolve().parents[2]
RELEASED = ROOT / "tests/released"
STAND_INS = ROOT / "tests/helpers/stand_ins"
MARKUP = "=<img src=x onerror=alert(1)>[red]"
ENVS = Path(os.environ.get("SLURM_BENCH_ENVS") or Path(sys.prefix).parent)
SMALL = {
    "name": "small",
    "deployment": {"model": "org/model", "hardware": "mi355x", "engine": {"kind": "vllm", "image": "org/engine:1"}},
    "load": {"isl": 64, "osl": 8, "concurrency": [2], "requests": "${{ 2 * concurrency }}"},
}
SPLIT = {"deployment.engine.kind": "sglang", "deployment": {"prefill": {"tp": 8}, "decode": {"count": 2, "tp": 8}}}


def need(present, reason):
    """Skip on a user's machine. In CI, everything must be there."""
    if not present:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {reason}; scripts/test and scripts/test-engines set it up")


def tool(path):
    need((ENVS / path).exists(), path)
    return ENVS / path


def bench(*changes, **fields):
    data = {**SMALL, **fields}
    for change in changes:
        data = merge.apply(data, as_override(change))
    return sb.Benchmark.parse(data)


def simulate(options):
    return {"deployment.engine.env.SLURM_BENCH_SIMULATE": options}


def plan(*changes, **cluster):
    return sb.Cluster(**cluster).plan(bench(*changes))


def flag(process, name):
    return process["argv"][process["argv"].index(name) + 1]


def by_name(job):
    return {process["name"]: process for process in job.processes}


def rehearse(*changes, cluster=None, **fields):
    run = sb.Cluster.load("local").with_(**(cluster or {})).submit(bench(*changes, **fields), rehearse=True)
    run.wait(120, progress=False)
    return run


class Done:
    def __init__(self, process):
        self.code, self.out, self.err = process.returncode, process.stdout, process.stderr
        assert "Traceback (most recent call last):\n  File" not in self.err, self.err

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self


def cli(*arguments, **env):
    command = [sys.executable, "-m", "slurm_bench", *map(str, arguments)]
    return Done(subprocess.run(command, capture_output=True, text=True, timeout=240, env={**os.environ, **env}))


def in_terminal(command, typed):
    """Types each text once its prompt has been shown. Returns the exit code, and all that was shown."""
    ours, theirs = os.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    screen, read = "", 0
    with contextlib.suppress(OSError), open(ours, "r+b", buffering=0) as terminal:
        for prompt, text in [*typed, ("\0", "")]:
            while prompt not in screen[read:]:
                assert select.select([terminal], [], [], 90)[0], screen
                screen += terminal.read(4096).decode(errors="replace")
            read = screen.index(prompt, read) + len(prompt)
            terminal.write(text.encode())
    return process.wait(90), screen


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)
    return value


def let_the_fault_last(seconds):
    """Keep an injected fault going for its length. To wait for something, use `eventually`."""
    time.sleep(seconds)


def program(folder, name, text):
    """A stand-in for a program that this machine lacks."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)
    return folder / name


def write_gsm8k(folder, problems):
    """Problems of our own, where lm-eval finds them under GSM8K's name if it runs in `folder`."""
    (data := folder / "openai/gsm8k").mkdir(parents=True)
    (data / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: .\n---\n")
    for split in ("train", "test"):
        (data / f"{split}.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))


def events(run, name, job="*"):
    found = (event for path in sorted(run.glob(f"jobs/{job}/events.jsonl")) for event in files.read_lines(path))
    return [event for event in found if event["event"] == name]


def temporary_folder(run):
    """That of the job which started last."""
    return Path(max(events(run, "temporary_folder"), key=lambda event: event["time"])["path"])


def commands_of(run):
    """Those of the first server start, by name."""
    return {command["name"]: command for command in events(run, "ready")[0]["commands"]}


def copy_source(to):
    for folder in ("slurm_bench", "recipes", "templates"):
        shutil.copytree(ROOT / folder, to / folder, ignore=shutil.ignore_patterns("__pycache__"))


def processes_in(folder):
    """The living processes whose command line or working directory is in `folder`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (entry / "cmdline").read_text(errors="replace").replace("\0", " ")
            if command and (f"{folder}/code/" in command or os.readlink(entry / "cwd").startswith(f"{folder}/")):
                found.append((int(entry.name), command))
    return found


def sweep_of(points):
    levels = f"${{{{ range(1, {points // 10 + 1}) }}}}"
    return bench({"load.concurrency": levels}, sweep={"deployment.engine.args.x": list(range(10))})


def copies_of(run, points, out):
    """A finished run of many points, each holding a copy of the one result of `run`. For tests of scale only."""
    made = sb.Cluster.load("local").plan(sweep_of(points), rehearse=True)
    record = new_record(1, made.site, str(out), made.points, made.jobs, {})
    write_submission(out, record, made.jobs, replace(run.directory.manifest, name=out.name))
    result = (run.results()[0].folder / "result.json").read_bytes()
    for job in made.jobs:
        (out / "jobs" / job.name / "end.json").write_text('{"state": "succeeded", "unfinished": []}')
    for point in made.points:
        (folder := out / "points" / point.id / "attempt-1").mkdir(parents=True)
        (folder / "result.json").write_bytes(result)
    return out


def planned_load(**changes):
    """The load of the small recipe with these changes, as the job is told it."""
    (job,) = plan({f"load.{name}": value for name, value in changes.items()}).jobs
    return job.for_node().task.sessions[0].points[0].load
