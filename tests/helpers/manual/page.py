"""Read a page of the manual as a list of steps that a reader follows.

A fenced block's language says what is done with it:

    console   Each `$ command` is run in bash, and the lines below it are its output. `cd` and `export` last.
    python    It is run in the page's one interpreter, as a notebook's cell is. A `text` block that follows it
              directly is what it prints.
    sh        It is not run, as it needs GPUs or a network. Its slurm-bench commands are parsed, and their recipes
              are planned.

An HTML comment directly above a block holds settings for that block, one on each line:

    save: PATH        Write the block to this file. `append: PATH` adds it to the file.
    exit: 1           The exit code of the block's last command, or several as `0 or 1`. All others must give 0.
    add: ARGUMENTS    Hidden arguments for the block's first command, such as `--rehearse`. The page must say so.
    from: REGEX       Show the output from the first line that matches. `to: REGEX` ends it with the next such line.
    hide: REGEX       Leave these lines out. `...` stands where `from`, `to` or `hide` left something out.
    varies: REGEX     Show these lines but do not check them, because noise decides their words.
    output: none      Run the commands, and show no output.
    skip: REASON      Do not run or plan the block. Its slurm-bench commands are still parsed.

A comment whose first line is `<!-- setup` holds shell lines that are run at that place and are not shown.
"""

import re
from dataclasses import dataclass, field

SETTINGS = ("save", "append", "exit", "add", "from", "to", "hide", "varies", "output", "skip")
_STEP = re.compile(
    r"^<!-- setup\n(?P<setup>(?s:.*?))^-->$"
    r"|(?:^<!--(?P<settings>(?:(?!-->)(?s:.))*)-->\n+)?^```(?P<language>\w*)\n(?P<text>(?s:.*?))^```$"
    r"(?:\n\n```text\n(?P<printed>(?s:.*?))^```$)?",
    re.MULTILINE,
)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


@dataclass
class Shown:
    """Output as the page shows it, and where it stands in the page's text."""

    text: str
    span: tuple[int, int]


@dataclass
class Command:
    line: str
    shown: Shown


@dataclass
class Step:
    language: str
    """The block's language, or `setup`."""
    text: str
    line_number: int
    settings: dict[str, str] = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)
    printed: Shown | None = None
    """The `text` block below a Python block."""


def steps_of(page):
    """Return the steps in a page's text."""
    steps = []
    for found in _STEP.finditer(page):
        line_number = page.count("\n", 0, found.start()) + 1
        if found["setup"] is not None:
            steps.append(Step("setup", found["setup"], line_number))
            continue
        step = Step(found["language"], found["text"], line_number, _settings(found["settings"] or "", line_number))
        if step.language == "console":
            assert step.text.startswith("$ "), f"line {line_number}: a console block must begin with `$ `"
            commands = _COMMAND.finditer(page, *found.span("text"))
            step.commands = [Command(command[1], Shown(command[2], command.span(2))) for command in commands]
        if step.language == "python" and found["printed"] is not None:
            step.printed = Shown(found["printed"], found.span("printed"))
        steps.append(step)
    return steps


def _settings(comment, line_number):
    pairs = [line.strip().partition(": ") for line in comment.strip().splitlines()]
    unknown = [name for name, _, _ in pairs if name not in SETTINGS]
    assert not unknown, f"line {line_number}: {unknown} is not among the settings {SETTINGS}"
    return {name: value for name, _, value in pairs}


def with_output(page, renewed):
    """Return the page's text with new output. `renewed` maps each span to its new text."""
    for (start, end), text in sorted(renewed.items(), reverse=True):
        page = page[:start] + text + page[end:]
    return page
