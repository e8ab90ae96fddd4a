"""`enter INFO COMMAND` opens a shell, or runs a command, in a worker's environment. `slurm-bench shell` uses it.

INFO is the path of an `AttachInfo` file. The file is in the agent's memory, where only the user can open it, because
the worker's variables hold secrets. COMMAND is a JSON list in hexadecimal, and an empty list asks for a shell.
"""

import json
import os
import sys
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.agents import AttachInfo

_START_SCRIPT = """for file in "$0"/.variables-*; do if [ -r "$file" ]; then command . "$file"; fi; done
if [ $# = 0 ]; then set -- "$(command -v bash || echo sh)"; fi
exec "$@"
"""
"""A script that loads the variables saved in the worker's folder, `$0`, and then runs the command or a shell."""


def _command_prefix(info: AttachInfo) -> list[str]:
    """Return the words that run a command in the worker's container, or in a new one if that container has exited."""
    commands = info.attach
    if not commands.join_running:
        return commands.start_new
    if not shell.run([*_without_terminal(commands.join_running, info), "true"], 30, env=info.env).code:
        return commands.join_running
    print("The worker's container has ended. This is a new one like it, before any setup line.", file=sys.stderr)
    if commands.remove_stale:
        shell.run(commands.remove_stale, 30, env=info.env)
    return commands.start_new


def _without_terminal(words: list[str], info: AttachInfo) -> list[str]:
    return [word for word in words if word != info.attach.terminal_flag]


def main(argv: list[str]) -> int:
    info, command = files.read(AttachInfo, Path(argv[0])), json.loads(bytes.fromhex(argv[1]))
    if info is None:
        sys.exit("The worker's job has ended.")
    prefix = _command_prefix(info) if sys.stdin.isatty() else _without_terminal(_command_prefix(info), info)
    words = [*prefix, "/bin/sh", "-c", _START_SCRIPT, info.folder, *command]
    os.execvpe(words[0], words, {**info.env, "TERM": os.environ.get("TERM", "dumb")})
