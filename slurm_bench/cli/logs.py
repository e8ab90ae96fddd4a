"""`slurm-bench logs`. Text is printed as it is read, because a log may be larger than the machine's memory."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from collections.abc import Iterable

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import output


def _as_json(texts: Iterable[tuple[str, str]]) -> None:
    """Print one object that maps each log's path to its text."""
    before = "{"
    for path, own in itertools.groupby(texts, key=lambda item: item[0]):
        output.verbatim(f'{before}{json.dumps(path)}: "')
        for _, text in own:
            output.verbatim(json.dumps(text)[1:-1])
        output.verbatim('"')
        before = ", "
    output.verbatim("{}\n" if before == "{" else "}\n")


def _as_text(texts: Iterable[tuple[str, str]]) -> None:
    shown = ""
    for path, own in itertools.groupby(texts, key=lambda item: item[0]):
        output.say(f"==> {path} <==", "bold")
        for _, text in own:
            shown = text.replace("\r\n", "\n").replace("\r", "\n")
            output.verbatim(markup.printable(shown))
            output.flush()
        if not shown.endswith("\n"):
            output.verbatim("\n")
    if not shown:
        output.say("There are no such logs yet.", stderr=True)


def logs(options: Namespace) -> None:
    run = sb.Run.open(options.run)
    texts = run.follow_logs(options.pattern, options.lines, wait=options.follow and not options.json)
    if options.json:
        _as_json(texts)
    else:
        _as_text(texts)
