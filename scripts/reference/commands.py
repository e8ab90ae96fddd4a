"""Describe the commands from their parser. argparse's own layout would depend on Python's version and the terminal."""

import argparse
import re

from scripts.reference.markdown import blocks, code_block, code_list, link, prose, table
from slurm_bench.cli.parser import build_parser


def _value(action: argparse.Action) -> str:
    """Return the placeholder for an argument's value, such as DIR or html|md."""
    if action.choices:
        return "|".join(action.choices)
    return " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or action.dest.upper()


def _in_usage(positional: argparse.Action) -> str:
    forms: dict[object, str] = {"?": "[{}]", "*": "[{} ...]", "+": "{} ...", argparse.REMAINDER: "[-- {} ...]"}
    return forms.get(positional.nargs, "{}").format(_value(positional))


def _row(action: argparse.Action) -> tuple[str, str]:
    if action.option_strings:
        *short, name = action.option_strings
        spelling = code_list([*short, name if action.nargs == 0 else f"{name} {_value(action)}"])
    else:
        spelling = f"`{_value(action)}`"
    if not action.help:
        raise ValueError(f"{spelling} needs a help text, from which the reference is written.")
    meaning = prose(action.help % vars(action))
    return spelling, f"{meaning} (repeatable)" if isinstance(action, argparse._AppendAction) else meaning


def _command(name: str, parser: argparse.ArgumentParser) -> str:
    shown = [each for each in parser._actions if each.dest != "help" and each.help != argparse.SUPPRESS]
    positionals = [each for each in shown if not each.option_strings]
    options = [each for each in shown if each.option_strings]
    usage = ["slurm-bench", name, *(["[OPTIONS]"] if options else []), *map(_in_usage, positionals)]
    return blocks(
        f"### {name}",
        prose(parser.description or ""),
        code_block("text", " ".join(usage)),
        table(("Argument", "Meaning"), map(_row, positionals + options)),
        code_block("text", parser.epilog or ""),
    )


def commands() -> dict[str, str]:
    parser = build_parser()
    (by_name,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    contents, sections = [], []
    for title, lines in re.findall(r"^(\S.*):\n((?:  .*\n?)+)", parser.description or "", re.MULTILINE):
        sections.append(f"## {title.capitalize()}")
        for name, summary in re.findall(r"^  (\S+) +(.*)", lines, re.MULTILINE):
            contents.append((link(f"`{name}`", name), prose(summary)))
            sections.append(_command(name, by_name[name]))
    return {"contents": table(("Command", "What it does"), contents), "sections": blocks(*sections)}
