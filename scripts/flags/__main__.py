import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.flags import clients, configurations, signatures
from scripts.flags.commands import ENV, PROGRAMS, Command, collect
from slurm_bench.node.simulator.settings import PLANNER_FLAGS
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.vllm import flags as vllm_flags

NOT_THE_ENGINES = re.compile(r"(NCCL|GLOO|MORI|HSA|AITER|TORCH|SLURM_BENCH)_|PYTHON|\w+_VISIBLE_DEVICES")
KNOWN = {
    "sglang==0.5.12": ("SGLANG_ZMQ_",),
    "vllm-router==0.1.14": ("moriio",),
}
"""What a release is known to lack. docs/topics/compatibility.md lists the same."""


def _verdicts(home: Path, program: str, argvs: list[tuple[str, ...]], folder: Path) -> list[str]:
    """What the program's parser has against each argv."""
    (file := folder / "commands.json").write_text(json.dumps(argvs))
    parse = [str(home / "bin/python"), "-I", str(Path(__file__).with_name("parse.py")), PROGRAMS[program][1], str(file)]
    done = subprocess.run(parse, capture_output=True, text=True, env=ENV)
    if done.returncode:
        sys.exit(f"{program} of {home.name} did not run: {done.stderr[-1500:]}")
    return list(json.loads(file.with_suffix(".verdicts").read_text()))


def _wrong_switches(home: Path, folder: Path) -> Iterator[str]:
    switches = sorted(vllm_flags.NEGATABLE | vllm_flags.PLAIN)
    argvs: list[tuple[str, ...]] = [("serve", "model", f"--{no}{name}") for name in switches for no in ("", "no-")]
    refused = _verdicts(home, "vllm serve", argvs, folder)
    for name, unknown, has_no_negation in zip(switches, refused[::2], refused[1::2], strict=True):
        if not unknown and bool(has_no_negation) == (name in vllm_flags.NEGATABLE):
            yield f"vllm_flags.py is wrong about --no-{name}"


def _parser_names(folder: Path) -> set[str]:
    """The flags of the parser that `_verdicts` ran last, without the `--no-` forms of its other flags."""
    names = set(json.loads((folder / "commands.names").read_text()))
    return names - {f"no-{name}" for name in names}


def _unread(home: Path, package: str, commands: list[Command]) -> Iterator[str]:
    words = set()
    for path in next(home.glob(f"lib/*/site-packages/{package}")).rglob("*.py"):
        words |= set(re.findall(r"[A-Z][A-Z0-9_]{5,}|\w+_mega_moe|\w+Connector", path.read_text(errors="replace")))
    for command in commands:
        yield from (f"no variable {n}" for n, _ in command.env if n not in words and not NOT_THE_ENGINES.match(n))
        named = re.findall(r"\w+_mega_moe|\w+Connector", " ".join(command.argv))
        yield from (f"no {name}" for name in named if name not in words)


def _servers(package: str, commands: list[Command]) -> list[Command]:
    return [c for c in commands if PROGRAMS[c.program][0] == package and "bench" not in c.program]


def _unchecked(everything: list[Command]) -> Iterator[str]:
    for package in ("vllm", "sglang"):
        used = {word for command in _servers(package, everything) for word in command.argv}
        for flag in PLANNER_FLAGS[package].split():
            if f"--{flag}" not in used:
                yield f"The simulator of {package} takes --{flag}, which no command here has."


def _engine_problems(home: Path, package: str, commands: list[Command], folder: Path) -> Iterator[str]:
    servers = _servers(package, commands)
    yield from _unread(home, package, servers)
    yield from configurations.problems(package, servers, home, folder)
    yield from _wrong_switches(home, folder) if package == "vllm" else ()
    yield from clients.problems(package, servers[0].image, home, folder)


def check(release: str, everything: list[Command], folder: Path, unseen: dict[str, set[str]]) -> bool:
    """Check one release, and take its server's flags out of `unseen`, which has those that each engine lists."""
    package, _, version = release.partition("==")
    home = Path(os.environ["SLURM_BENCH_ENVS"], f"{package}-{version}")
    commands = [
        command
        for command in everything
        if PROGRAMS[command.program][0] == package and f":v{version}" in (command.image or f":v{version}")
    ]
    found: list[str] = []
    for program in dict.fromkeys(command.program for command in commands):
        argvs = [command.argv for command in commands if command.program == program]
        found += filter(None, _verdicts(home, program, argvs, folder))
        if package in ENGINES and "bench" not in program:
            names = _parser_names(folder)
            found += [f"flag_names.py lacks {name}" for name in sorted(names - ENGINES[package].flag_names)]
            unseen[package] -= names
    if package in ENGINES:
        found += _engine_problems(home, package, commands, folder)
        found += signatures.problems(release, next(home.glob(f"lib/*/site-packages/{package}")))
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
    unseen = {package: set(ENGINES[package].flag_names) for package in ("vllm", "sglang")}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_STATE_HOME": folder, "PYTHONPATH": os.getcwd()}
        passed = [check(release, everything, Path(tempfile.mkdtemp(dir=folder)), unseen) for release in releases]
    stale = [f"No release of {package} has the flag {name}." for package in unseen for name in sorted(unseen[package])]
    for problem in stale:
        print(problem)
    return int(bool(unchecked or stale) or not all(passed))


sys.exit(main(sys.argv[1:]))
