"""Handle the commands that follow a run: `status`, `wait`, `logs`, `fetch`, `shell` and `cancel`."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterable

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import output, search_views, status_views, views
from slurm_bench.results import searches

_MOST_AT_THE_END = 5
"""How many distinct notes, and how many distinct failures, `wait` ends with."""


def _show(status: sb.Status, as_json: bool) -> int:
    """Print a status, and return the exit code: 1 if the run has ended without success."""
    if as_json:
        output.as_json(status.to_dict())
    else:
        status_views.status(status)
    return int(status.done and status.state != "succeeded")


def finish(run: sb.Run, status: sb.Status, as_json: bool) -> int:
    """Print the results of a run that has been waited for, and return the exit code."""
    if as_json or not status.points:
        return _show(status, as_json)
    rows = run.results()
    short_ids = views.results(rows, most_notes=_MOST_AT_THE_END, errors=False)
    search_views.rankings(searches.rank_searches(run.refreshed(), rows) if status.searches else [])
    status_views.failures(status, _MOST_AT_THE_END, short_ids)
    output.say()
    status_views.headline(status)
    status_views.next_step(status)
    return int(status.state != "succeeded")


def status(options: Namespace) -> int:
    now = sb.Run.open(options.run).status()
    return _show(now if options.price is None else now.with_price(options.price), options.json)


def wait(options: Namespace) -> int:
    run = sb.Run.open(options.run)
    return finish(run, run.wait(options.timeout), options.json)


def cancel(options: Namespace) -> None:
    _show(sb.Run.open(options.run).cancel(options.points), options.json)


def shell(options: Namespace) -> int:
    return sb.Run.open(options.run).shell(options.process, options.words)


def fetch(options: Namespace) -> None:
    run, fetched, screen = sb.Run.open(options.run), set(), output.console(stderr=True)
    with screen.status("Fetching") as line:

        def progress(name: str) -> None:
            fetched.add(name)
            line.update(f"Fetching: {markup.count(len(fetched), 'file')}")

        left = run.fetch(options.large, progress=progress)
    if options.json:
        outcome = {"fetched": sorted(fetched), "left": left, "conflicts": run.conflicts}
        output.as_json({**run.status(refresh=False).to_dict(), **outcome})
    output.say(f"Fetched {markup.count(len(fetched), 'file')} into {run.path}", stderr=options.json)
    if left:
        files = markup.count(len(left), "large file")
        output.say(f"Left {files}, such as {left[0]}. --large brings them.", stderr=True)


def _logs_as_json(chunks: Iterable[tuple[str, str]]) -> None:
    """Print one object that maps each log's path to its text."""
    separator = "{"
    for path, group in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
        output.verbatim(f'{separator}{json.dumps(path)}: "')
        for _, text in group:
            output.verbatim(json.dumps(text)[1:-1])
        output.verbatim('"')
        separator = ", "
    output.verbatim("{}\n" if separator == "{" else "}\n")


def _logs_as_text(chunks: Iterable[tuple[str, str]]) -> None:
    shown = ""
    for path, group in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
        output.say(f"==> {path} <==", "bold")
        for _, text in group:
            shown = text.replace("\r\n", "\n").replace("\r", "\n")
            output.verbatim(markup.printable(shown))
            output.flush()
        if not shown.endswith("\n"):
            output.verbatim("\n")
    if not shown:
        output.say("There are no such logs yet.", stderr=True)


def logs(options: Namespace) -> None:
    """Print each chunk as it is read, because a log may be larger than the machine's memory."""
    run = sb.Run.open(options.run)
    chunks = run.follow_logs(options.pattern, options.lines, wait=options.follow and not options.json)
    if options.json:
        _logs_as_json(chunks)
    else:
        _logs_as_text(chunks)
