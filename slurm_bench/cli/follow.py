"""The commands that follow a run."""

from __future__ import annotations

from argparse import Namespace

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import output, search_views, views
from slurm_bench.results import searches


def _show(now: sb.Status, as_json: bool) -> int:
    if as_json:
        output.as_json(now.to_dict())
    else:
        views.status(now)
    return int(now.done and now.state != "succeeded")


def finish(run: sb.Run, now: sb.Status, as_json: bool) -> int:
    if as_json or not now.points:
        return _show(now, as_json)
    rows = run.results()
    views.results(rows, errors=False)
    search_views.questions(searches.questions(run.refreshed(), rows) if now.searches else [])
    output.say(repr(now), "bold")
    views.advice(now)
    return int(now.state != "succeeded")


def status(options: Namespace) -> int:
    return _show(sb.Run.open(options.run).status(), options.json)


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
        about = {"fetched": sorted(fetched), "left": left, "conflicts": run.conflicts}
        output.as_json({**run.status(refresh=False).to_dict(), **about})
    output.say(f"Fetched {markup.count(len(fetched), 'file')} into {run.path}", stderr=options.json)
    if left:
        output.say(
            f"Left {markup.count(len(left), 'large file')}, such as {left[0]}. --large brings them.", stderr=True
        )
