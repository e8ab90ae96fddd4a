"""`enter DOOR ORDER`: become a shell beside a worker, or run a command there.

DOOR is a file in the agent's memory, which only the user can open, since the worker's variables hold secrets.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.agents import Door

_START = """for file in "$0"/.variables-*; do if [ -r "$file" ]; then command . "$file"; fi; done
if [ $# = 0 ]; then set -- "$(command -v bash || echo sh)"; fi
exec "$@"
"""


def _way_in(door: Door) -> list[str]:
    entrance = door.entrance
    if not entrance.join:
        return entrance.anew
    if not shell.run([*_without_terminal(entrance.join, door), "true"], 30, env=door.env).code:
        return entrance.join
    print("The worker's container has ended. This is a new one like it, before any setup line.", file=sys.stderr)
    if entrance.clear:
        shell.run(entrance.clear, 30, env=door.env)
    return entrance.anew


def _without_terminal(words: list[str], door: Door) -> list[str]:
    return [word for word in words if word != door.entrance.terminal_flag]


def main(argv: list[str]) -> int:
    door, command = files.read(Door, Path(argv[0])), json.loads(bytes.fromhex(argv[1]))
    if door is None:
        sys.exit("The worker's job has ended.")
    way = _way_in(door) if sys.stdin.isatty() else _without_terminal(_way_in(door), door)
    words = [*way, "/bin/sh", "-c", _START, door.folder, *command]
    os.execvpe(words[0], words, {**door.env, "TERM": os.environ.get("TERM", "dumb")})
