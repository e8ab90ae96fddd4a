"""Follow a page of the manual as its reader would. `page.py` describes what a page may hold.

With RECORD=1, the output that the page shows is replaced by what was printed, instead of being compared with it.
"""

import os
import re
import shlex

from slurm_bench.cli.parser import build_parser
from tests.helpers.manual import output
from tests.helpers.manual.page import steps_of, with_output
from tests.helpers.support import ROOT

_MEASURES_NOTHING = re.compile(r"slurm-bench (plan|fit|diff)\b")
"""The commands whose output does not depend on how busy the machine is, so that a page must show all of it."""
_PATH_OF_THIS_MACHINE = re.compile(r"/tmp/(?!sb-)|/var/tmp/|slurm-bench-sandbox")


def follow(page, reader, record=None):
    """Do all that a page says. `page` is its path in the repository, and `reader` is one of those in `readers.py`."""
    path = ROOT / page
    text = path.read_text()
    record = os.environ.get("RECORD") == "1" if record is None else record
    renewed = {}
    for step in steps_of(text):
        where = f"{page}:{step.line_number}"
        for source, shown, printed in _do(step, reader, where):
            wanted = output.excerpt(printed, step.settings)
            if record:
                assert not _PATH_OF_THIS_MACHINE.search(wanted), f"{where}: a path of this machine is in\n{wanted}"
                renewed[shown.span] = wanted
            elif step.settings.get("output") != "none":
                is_complete = bool(_MEASURES_NOTHING.match(source))
                problem = output.difference(shown.text, printed, step.settings.get("varies"), is_complete)
                assert not problem, f"{where}: {problem}\nRECORD=1 renews the page. It got:\n$ {source}\n{printed}"
    if record:
        assert path.read_text() == text, f"{page} was edited while it was being recorded"
        path.write_text(with_output(text, renewed))


def _do(step, reader, where):
    """Do one step. Yield each command or block that has output, with what the page shows and what was printed."""
    settings = step.settings
    if "skip" in settings:
        commands_in("\n".join(command.line for command in step.commands) or step.text)
    elif "save" in settings or "append" in settings:
        reader.save(settings.get("save") or settings["append"], step.text, append="append" in settings)
    elif step.language == "setup":
        _type(reader, "set -e\n" + step.text, "0", where)
    elif step.language == "sh":
        for options in commands_in(step.text):
            if getattr(options, "recipe", None):
                _type(reader, _plan_for(options), "0", where)
    elif step.language == "python":
        error, printed = reader.python(step.text)
        assert not error, f"{where}: {error}"
        if step.printed:
            yield step.text, step.printed, printed
    for command in [] if "skip" in settings else step.commands:
        hidden = settings.get("add", "") if command is step.commands[0] else ""
        codes = settings.get("exit", "0") if command is step.commands[-1] else "0"
        yield command.line, command.shown, _type(reader, f"{command.line} {hidden}", codes, where)


def _type(reader, script, codes, where):
    code, printed = reader.type(script)
    assert str(code) in codes.split(" or "), f"{where}: exit code {code} instead of {codes}\n$ {script}\n{printed}"
    return printed


def commands_in(script):
    """Parse the slurm-bench commands in shell lines, and return their options. A wrong command fails the test."""
    parsed = []
    for line in re.findall(r"^ *slurm-bench (.*)", script.replace("\\\n", " "), re.MULTILINE):
        words = shlex.split(re.split(r" (?:[|>]|&&|\|\|)", line)[0], comments=True)
        try:
            options, extra = build_parser().parse_known_args(words)
        except SystemExit as end:
            assert not end.code, f"This command is refused: slurm-bench {line}"
            continue
        takes_extra = hasattr(options, "points") and not any(word.startswith("-") for word in extra)
        assert not extra or takes_extra, f"{extra} is refused in: slurm-bench {line}"
        parsed.append(options)
    return parsed


def _plan_for(options):
    """Return the command that plans what a parsed command would submit or check."""
    words = ["slurm-bench", "plan", options.recipe, *(["--cluster", options.cluster] if options.cluster else [])]
    for flag in ("only", "set"):
        for value in getattr(options, flag) or ():
            words += [f"--{flag}", value]
    return shlex.join(words)
