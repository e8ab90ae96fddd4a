import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.flags import clients
from scripts.flags.commands import PROGRAMS, Command, collect
from slurm_bench.node.simulator.settings import PLANNER_FLAGS
from slurm_bench.stack.engines import ENGINES

NOT_THE_ENGINES = re.compile(r"(NCCL|GLOO|MORI|HSA)_|\w+_VISIBLE_DEVICES")
KNOWN = {
    "vllm==0.27.1": ("aiter_mega_moe",),
    "sglang==0.5.12": ("SGLANG_AMD_FLYDSL_MEGA_MOE_MTPR",),
    "vllm-router==0.1.14": ("moriio",),
}
"""What a release is known to lack. docs/engines.md lists the same."""
_ENV = {**os.environ, "HF_HUB_OFFLINE": "1", "VLLM_TARGET_DEVICE": "cpu"}


def _refusals(home: Path, program: str, commands: list[Command], folder: Path) -> Iterator[str]:
    (file := folder / "commands.json").write_text(json.dumps([command.argv for command in commands]))
    parse = [str(home / "bin/python"), "-I", str(Path(__file__).with_name("parse.py")), PROGRAMS[program][1], str(file)]
    done = subprocess.run(parse, capture_output=True, text=True, env=_ENV)
    if done.returncode:
        yield f"{program} did not run: {done.stderr[-1500:]}"
    else:
        yield from filter(None, json.loads(file.with_suffix(".verdicts").read_text()))


def _unread(home: Path, package: str, commands: list[Command]) -> Iterator[str]:
    words = set()
    for path in next(home.glob(f"lib/*/site-packages/{package}")).rglob("*.py"):
        words |= set(re.findall(r"[A-Z][A-Z0-9_]{5,}|\w+_mega_moe|\w+Connector", path.read_text(errors="replace")))
    for command in commands:
        yield from (f"no variable {n}" for n in command.variables if n not in words and not NOT_THE_ENGINES.match(n))
        named = re.findall(r"\w+_mega_moe|\w+Connector", " ".join(command.argv))
        yield from (f"no {name}" for name in named if name not in words)


def _servers(package: str, commands: list[Command]) -> list[Command]:
    return [c for c in commands if PROGRAMS[c.program][0] == package and "bench" not in c.program]


def _unchecked(everything: list[Command]) -> Iterator[str]:
    for package, flags in PLANNER_FLAGS.items():
        used = {word for command in _servers(package, everything) for word in command.argv}
        for flag in flags.split():
            if f"--{flag}" not in used:
                yield f"The simulator of {package} takes --{flag}, which no command here has."


def _engine_problems(home: Path, package: str, commands: list[Command], folder: Path) -> Iterator[str]:
    engine, servers = ENGINES[package], _servers(package, commands)
    yield from _unread(home, package, servers)
    flags = servers[0].argv[engine.parser_skips - PROGRAMS[servers[0].program][2] :]
    check = [str(home / "bin/python"), *(engine.parser_check or ())[1:], *flags]
    for extra, wanted in (([], 0), (["--no-such-flag"], 2)):
        done = subprocess.run([*check, *extra], capture_output=True, text=True, env=_ENV)
        if done.returncode != wanted:
            yield f"the parser of doctor --deep exits {done.returncode}, not {wanted}: {done.stderr[-500:]}"
    yield from clients.problems(package, servers[0].image, home, folder)


def check(release: str, everything: list[Command], folder: Path) -> bool:
    package, _, version = release.partition("==")
    home = Path(os.environ["SLURM_BENCH_ENVS"], f"{package}-{version}")
    commands = [
        command
        for command in everything
        if PROGRAMS[command.program][0] == package and f":v{version}" in (command.image or f":v{version}")
    ]
    found: list[str] = []
    for program in dict.fromkeys(command.program for command in commands):
        found += _refusals(home, program, [command for command in commands if command.program == program], folder)
    found += _engine_problems(home, package, commands, folder) if package in ENGINES else ()
    known = KNOWN.get(release, ())
    found += [f"it no longer lacks /{gap}/" for gap in known if not any(gap in problem for problem in found)]
    new = [problem for problem in found if problem.startswith("it no") or not any(gap in problem for gap in known)]
    print(f"{release}: {len(commands)} commands, {'FAILED' if new else 'ok'}", flush=True)
    for problem in dict.fromkeys(found):
        print(f"  {'' if problem in new else 'known: '}{problem if problem in new else problem[:100]}", flush=True)
    return not new


def main(releases: list[str]) -> int:
    everything = collect([release.split("==") for release in releases if release.partition("==")[0] in ENGINES])
    unchecked = list(_unchecked(everything))
    for problem in unchecked:
        print(problem)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_STATE_HOME": folder, "PYTHONPATH": os.getcwd()}
        passed = [check(release, everything, Path(tempfile.mkdtemp(dir=folder))) for release in releases]
    return int(bool(unchecked) or not all(passed))


sys.exit(main(sys.argv[1:]))
