"""Fill the template of each reference page with the tables that come from the code."""

import inspect
import re
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path

from scripts.reference import commands, fields, python_api
from scripts.reference.markdown import Docstring, code_list, prose, table
from slurm_bench.common.error_kinds import ERROR_KINDS, WARNING_CODES
from slurm_bench.errors import EXIT_CODES, SlurmBenchError
from slurm_bench.metrics.table import SECTIONS, Metric

COMMAND = "python -m scripts.reference"
FOLDER = Path(__file__).parents[2] / "docs/reference"
_TEMPLATES = Path(__file__).parent / "templates"


def _metric_table(metrics: Mapping[str, Metric]) -> str:
    neighbours = groupby(metrics, lambda name: (metrics[name].unit, metrics[name].definition))
    rows = [(code_list(names), unit or "count", prose(definition)) for (unit, definition), names in neighbours]
    return table(("Name", "Unit", "Definition"), rows)


def _metrics() -> dict[str, str]:
    return {name: _metric_table(metrics) for name, metrics in SECTIONS.items()}


def _errors() -> dict[str, str]:
    kinds = [
        (f"`{kind}`", prose(about.meaning), prose(f"{about.hint} {about.more_advice}"))
        for kind, about in ERROR_KINDS.items()
    ]
    exceptions = [
        (f"`sb.{name}`", code_list(base.__name__ for base in thing.__bases__), str(thing.exit_code), meaning)
        for name, thing in python_api.public_objects().items()
        if inspect.isclass(thing) and issubclass(thing, SlurmBenchError)
        for meaning in [" ".join(Docstring.parse(thing.__doc__).paragraphs)]
    ]
    return {
        "kinds": table(("Kind", "What happened", "What to do"), kinds),
        "warnings": table(("Code", "Meaning"), ((f"`{code}`", prose(text)) for code, text in WARNING_CODES.items())),
        "exit_codes": table(("Code", "Meaning"), ((str(code), text) for code, text in EXIT_CODES.items())),
        "exceptions": table(("Exception", "Derived from", "Exit code", "Meaning"), exceptions),
    }


PAGES: dict[str, Callable[[], dict[str, str]]] = {
    "recipes.md": fields.recipes,
    "cluster-files.md": fields.cluster_files,
    "commands.md": commands.commands,
    "python.md": python_api.python,
    "metrics.md": _metrics,
    "errors.md": _errors,
}
"""For each page, the function that returns the text for each `<!-- name -->` line of its template."""


def render(page: str) -> str:
    """Return the text of one page. Raises `ValueError` if its template has no place for something that the code has."""
    pieces = PAGES[page]()
    template = (_TEMPLATES / page).read_text(encoding="utf-8")
    text = re.sub(r"^<!-- (\w+) -->$", lambda match: pieces.pop(match[1]), template, flags=re.MULTILINE)
    if pieces:
        raise ValueError(f"{_TEMPLATES / page} has no line for {', '.join(pieces)}.")
    return f"<!-- Generated from the code and scripts/reference/templates by `{COMMAND}`. Do not edit. -->\n\n{text}"
