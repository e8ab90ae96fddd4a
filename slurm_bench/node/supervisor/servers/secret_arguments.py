"""Give a program a secret as an argument, without putting it on a command line that other users can read.

The arguments keep their references until the program's own Python fills them in from its variables. A program that is
not written in Python can only be given the value itself.
"""

import os
import re

from slurm_bench.contract import secret_references
from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.processes import Process
from slurm_bench.contract.secret_references import CARRIER_PREFIX

_FILL_AND_RUN = f"""import json, os, re, runpy, sys
def fill(word):
    def value(found):
        secret = os.environ.get("{KEY_VARIABLE}" if found[1] == "api-key" else "{CARRIER_PREFIX}" + found[1], "")
        return json.dumps(secret)[1:-1] if word.startswith('{{"') else secret
    return re.sub("<<secret:([^<>]*)>>", value, word)
how, *sys.argv = map(fill, sys.argv[1:])
if how == "-m":
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
elif how == "-c":
    code, sys.argv[0] = sys.argv[0], how
    exec(code, {{"__name__": "__main__"}})
else:
    sys.argv.insert(0, how)
    if not sys.path[0]:
        sys.path[0] = os.path.dirname(os.path.realpath(how))
    runpy.run_path(how, run_name="__main__")
"""
"""A Python program that fills in the secrets in its arguments, and then runs them as `python` would."""
# pip names a script's interpreter in the first line, or in the second where its path is long or holds a space.
_RUN_WITH_SHEBANG = """program=$(command -v "$1")
{ read -r first; read -r second; } 2>/dev/null <"$program"
case $first in '#!'*python*) shift; exec ${first#??} -c "$0" "$program" "$@" ;; esac
case $second in "'''exec' "*python*)
    shift; second=${second#* }; eval "exec ${second%% \\"\\$0\\"*}"' -c "$0" "$program" "$@"' ;;
esac
exec """
"""The start of a shell script that runs `_FILL_AND_RUN` with the interpreter of a Python script.

Any other program is run by the command that is appended to the final `exec`.
"""


def _interpreter_length(argv: list[str]) -> int:
    """Return how many words at the start of a Python command are the interpreter and its options."""
    length = 1
    while length < len(argv) and argv[length].startswith("-") and argv[length] not in ("-m", "-c"):
        length += 2 if argv[length] in ("-X", "-W") else 1
    return length


def command_for(process: Process) -> list[str]:
    """Return the whole command that starts the process. The simulator fills in its own arguments."""
    launcher = [secret_references.fill(word, os.environ) for word in process.launcher]
    return launcher + (process.argv if process.wrapper("simulator") else _with_deferred_secrets(process.argv))


def _with_deferred_secrets(argv: list[str]) -> list[str]:
    """Return a command that runs `argv`, and fills in its secrets only once it has started."""
    if not any(map(secret_references.has_reference, argv)):
        return argv
    if re.fullmatch(r"python[\d.]*", os.path.basename(argv[0])):
        length = _interpreter_length(argv)
        return [*argv[:length], "-c", _FILL_AND_RUN, *argv[length:]]
    plain_command = " ".join(map(secret_references.shell_word, argv))
    return ["/bin/sh", "-c", _RUN_WITH_SHEBANG + plain_command, _FILL_AND_RUN, *argv]
