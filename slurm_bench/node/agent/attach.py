"""`enter DOOR ORDER`: become a shell beside a worker, or run a command there.

DOOR is a file in the agent's memory, which only the user can open, since the worker's variables hold secrets.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.agents import AttachInfo

_START = """for file in "$0"/.variables-*; do if [ -r "$file" ]; then command . "$file"; fi; done
if [ $# = 0 ]; then set -- "$(command -v bash || echo sh)"; fi
exec "$@"
"""


def _way_in(door: AttachInfo) -> list[str]:
    entrance = door.attach
    if not entrance.join_running:
        return entrance.start_new
    if not shell.run([*_without_terminal(entrance.join_running, door), "true"], 30, env=door.env).code:
        return entrance.join_running
    print("The worker's container has ended. This is a new one like it, before any setup line.", file=sys.stderr)
    if entrance.remove_stale:
        shell.run(entrance.remove_stale, 30, env=door.env)
    return entrance.start_new


def _without_terminal(words: list[str], door: AttachInfo) -> list[str]:
    return [word for word in words if word != door.attach.terminal_flag]


def main(argv: list[str]) -> int:
    door, command = files.read(AttachInfo, Path(argv[0])), json.loads(bytes.fromhex(argv[1]))
    if door is None:
        sys.exit("The worker's job has ended.")
    way = _way_in(door) if sys.stdin.isatty() else _without_terminal(_way_in(door), door)
    words = [*way, "/bin/sh", "-c", _START, door.folder, *command]
    os.execvpe(words[0], words, {**door.env, "TERM": os.environ.get("TERM", "dumb")})
