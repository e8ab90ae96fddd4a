"""Fills the templates."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import jinja2

from slurm_bench import markup, shipped
from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.results import answers, columns, frames, gputime, kernels
from slurm_bench.results.compare import Comparison, compare
from slurm_bench.results.contest import shared_findings
from slurm_bench.results.history import History, history
from slurm_bench.results.lines import short_run_names
from slurm_bench.results.report import boards, summary
from slurm_bench.results.result import Result, grouped
from slurm_bench.results.table import Results
from slurm_bench.runs import recall
from slurm_bench.runs.directory import RunDirectory
from slurm_bench.spec import metrics
from slurm_bench.version import VERSION

Runs = Sequence[tuple[RunDirectory, Results]]
_COSTS = ("output_tokens_per_joule", "output_tokens_per_dollar", "dollars_per_million_output_tokens")
_MOST_CONTESTS = 12
_RUNS_OF_A_HISTORY = 3
_MOST_RUNS_IN_DETAIL = 4


def _commands(row: Result) -> str:
    provenance = row.provenance
    lines = [
        f"# {key}: {json.dumps(value)}"
        for key, value in provenance.items()
        if key not in ("commands", "dialect") and value
    ]
    for command in provenance.get("commands", ()):
        variables = [f"{name}={shlex.quote(value)}" for name, value in command["env"].items()]
        launcher = [] if row["simulated"] else command["launcher"]
        lines += [
            f"\n# {command['name']} on {command['node']}",
            " ".join([*variables, shlex.join([*launcher, *command["argv"]])]),
        ]
    return "\n".join(lines)


def _within(rows: Results) -> Comparison:
    """Old against new where each layout was run with several images, and else each series against the first."""
    with contextlib.suppress(InputError):
        found = compare(rows, by="image")
        compared = {name for contest in found.contests for name in (contest.a, contest.b)}
        if compared == {row["label"] for row in rows}:
            return found
    return compare(rows)


def _comparisons(first: Results, *others: Results) -> list[Comparison]:
    if not others:
        return [_within(first.filter(search=None))]  # A search ranks its layouts itself.
    return [compare(first, other) for other in others if not (first and other) or first.simulated == other.simulated]


def _markdown_text(value: object) -> str:
    return (
        re.sub(r"([\\`*_\[\]|~$@#!])", r"\\\1", markup.printable(value))
        .replace("&", "&amp;")
        .replace("<", "&lt;")
        .replace("\n", " ")
    )


class _Verbatim(str):
    """Markdown that is ready, and is not escaped again."""


def _code_block(lines: Sequence[str]) -> _Verbatim:
    """Its fence is longer than any that the text holds."""
    text = markup.printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _Verbatim(f"{fence}sh\n{text}\n{fence}")


def _over_time(runs: Runs, asked: bool) -> History | None:
    names = {run.manifest["benchmark"] for run, _ in runs}
    if asked or (len(runs) >= _RUNS_OF_A_HISTORY and len(names) == 1):
        return history(runs[0][0].manifest["benchmark"], runs, None)
    return None


def _latest(runs: Runs, over_time: History) -> Runs:
    by_path = {str(run.path): (run, rows) for run, rows in runs}
    return [by_path[night.path] for night in over_time.runs[-2:]]


def _figures(results: Results, chosen: columns.Names | None, with_run: bool) -> dict[str, Any]:
    shapes = grouped(results, lambda row: row.shape)
    settings = ["rate"] if any(row["rate"] for row in results) else []
    settings += ["isl", "osl", "gpus"] if len(shapes) > 1 else ["gpus"]
    names = [name for name in columns.chosen(results, chosen) if name not in ("label", "concurrency", *settings)]
    readings = [name for name in (*metrics.TELEMETRY, *_COSTS) if any(row[name] is not None for row in results)]
    scores = {(row["run"], row["label"], str(row["accuracy"])): row for row in results if row["accuracy"]}
    states = Counter(row["state"] for row in results)
    return {
        "results": results,
        "marks": partial(summary.marks, among_real=not all(row["simulated"] for row in results)),
        "shapes": shapes,
        "settings": settings,
        "run_names": short_run_names(results),
        "columns": names,
        "readings": readings,
        "scores": list(scores.values()),
        "states": ", ".join(f"{number:,} {state}" for state, number in states.items()) or "none",
        "setups": list(dict.fromkeys(f"{row['model']} on {row['hardware']} with {row['engine']}" for row in results)),
        "images": list(dict.fromkeys(row["image"] for row in results if row["image"])),
        "fakes": list(dict.fromkeys(fake for row in results for fake in row["fakes"])),
        "failures": summary.failures(results, with_run),
        "caveats": summary.caveats(results, with_run),
    }


def _compared(runs: Runs, results: Results) -> dict[str, Any]:
    comparisons = _comparisons(*(rows for _, rows in runs))
    contests = [contest for comparison in comparisons for contest in comparison.contests]
    return {
        "contests": contests[:_MOST_CONTESTS],
        "more_contests": max(0, len(contests) - _MOST_CONTESTS),
        "shared_findings": shared_findings(contests),
        "left_out": [sentence for comparison in comparisons for sentence in comparison.left_out],
        "kernels": kernels.tables(results) + [one.table() for found in comparisons for one in found.profiles],
    }


def _charts(
    results: Results, questions: Sequence[tuple[RunDirectory, answers.Question]], over_time: History | None
) -> dict[str, Any]:
    rows = results.succeeded()
    try:
        found = {f"search-{at}": boards.of_search(one, run.simulated, rows) for at, (run, one) in enumerate(questions)}
        if over_time and over_time.series:
            found["history"] = boards.of_history(over_time, results)
        if rows:
            found["results"] = boards.of_results(rows)
        plotly = frames.optional("plotly.offline").get_plotlyjs() if found else ""
    except frames.MissingExtra as error:
        return {"boards": {}, "chart_problem": f"The charts are left out. {error}"}
    return {"boards": found, "plotly": plotly}


def _environment(form: str) -> jinja2.Environment:
    def escaped(value: object) -> object:
        return value if isinstance(value, _Verbatim) else _markdown_text(value)

    page = jinja2.Environment(
        loader=jinja2.FunctionLoader(shipped.template),
        autoescape=form == "html",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=escaped if form == "md" else None,
    )
    page.filters |= {
        "show": show,
        "printable": markup.printable,
        "code_block": _code_block,
        "title_of": columns.title,
        "verbatim": lambda text: _Verbatim(text.rstrip()),
    }
    page.globals |= {
        "metrics": metrics.METRICS,
        "cell": columns.cell,
        "commands": _commands,
        "source": shipped.template,
        "name_of": summary.name_of,
        "outcome": summary.outcome,
        "version": VERSION,
    }
    return page


def render(runs: Runs, form: str = "html", chosen: columns.Names | None = None, as_history: bool = False) -> str:
    """Of a long history, only the last two runs are given in detail."""
    if form not in ("html", "md"):
        raise InputError(f'A report is "html" or "md", not "{form}".')
    over_time = _over_time(runs, as_history)
    is_long = over_time and (as_history or len(runs) > _MOST_RUNS_IN_DETAIL)
    runs = _latest(runs, over_time) if over_time and is_long else runs
    results = Results(row for _, rows in runs for row in rows)
    questions = [(run, question) for run, rows in runs for question in answers.questions(run, rows)]
    context = {
        "title": over_time.name if over_time else ", ".join(run.name for run, _ in runs),
        "banner": markup.SIMULATED if any(run.simulated for run, _ in runs) else None,
        "several_runs": len(runs) > 1,
        "history": over_time,
        "detailed": [run.name for run, _ in runs] if is_long else [],
        "questions": questions,
        "headlines": summary.headlines([row for row in results if not row["search"]], len(runs) > 1),
        "times": [{"run": run.name, **gputime.breakdown(run, job)} for run, _ in runs for job in run.jobs],
        "reproduce": list(dict.fromkeys(line for run, _ in runs for line in recall.commands(run))),
        **_figures(results, chosen, len(runs) > 1),
        **_compared(runs, results),
        **(_charts(results, questions, over_time) if form == "html" else {}),
    }
    return _environment(form).get_template(f"report.{form}").render(context)
