"""Show the progress of a run while it is waited for: in place in a notebook or terminal, or line by line in a pipe."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from slurm_bench import markup
from slurm_bench.run.tracking.status import JobStatus, Status

Show = Callable[[Status, str], None]
"""A function that displays a status, with a note about the connection or the file that is being fetched."""
_MAX_JOBS = 8
"""The most running jobs, and the most searches, that get a line."""
_MAX_PROCESSES = 8
"""The most starting processes of one job whose last log line is shown."""
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10, 300
"""A pipe gets the progress at intervals that double from the first of these to the second."""


def _job_line(job: JobStatus) -> str:
    return f"  {job.name}{f' ({job.id})' if job.id else ''}: {job.shown_detail or job.state}"


def _queue_lines(queued: list[JobStatus]) -> list[str]:
    """Return a line for the job that should start first, and one that counts the other queued jobs."""
    if not queued:
        return []
    first = min(queued, key=lambda job: job.expected_start or math.inf)
    others = [f"  and {markup.count(len(queued) - 1, 'more job')} in the queue"] if len(queued) > 1 else []
    return [_job_line(first), *others]


def _lines(status: Status) -> list[str]:
    """Return the lines that show a status: the counts of its points, and what each active job or search is doing."""
    jobs = [*status.prefetch, *status.jobs]
    running = [job for job in jobs if job.state == "running"]
    lines = [repr(status) + (" [simulated]" if status.simulated else "")]
    for job in running[:_MAX_JOBS]:
        lines.append(_job_line(job))
        lines += [f"    {process}: {line}" for process, line in list(job.last_lines.items())[:_MAX_PROCESSES]]
    if len(running) > _MAX_JOBS:
        lines.append(f"  and {markup.count(len(running) - _MAX_JOBS, 'more running job')}")
    lines += _queue_lines([job for job in jobs if job.state == "pending"])
    searching = [search for search in status.searches if not search.ending]
    return lines + [f"  {search.series}, {search.where}: {search.bracket}" for search in searching[:_MAX_JOBS]]


def _in_notebook(shell: Any) -> Show:
    display = sys.modules["IPython.display"].display
    handle = display({"text/plain": ""}, raw=True, display_id=True)
    shown: Status | None = None

    def after_cell(execution: Any) -> None:
        """Clear the live display if the cell ends in `wait()`, because the notebook then shows the same status."""
        shell.events.unregister("post_run_cell", after_cell)
        if execution and shown is not None and execution.result is shown:
            handle.update({"text/plain": ""}, raw=True)

    shell.events.register("post_run_cell", after_cell)

    def show(status: Status, note: str) -> None:
        nonlocal shown
        shown = status
        handle.update(
            {"text/html": status._repr_html_() + markup.html_text(note), "text/plain": repr(status)}, raw=True
        )

    return show


class _IntoPipe:
    """Prints the progress to a log or a pipe, where every line stays.

    The first job's start, the first failure and a lost connection are printed at once. Anything else waits for the next
    interval, and is printed only if something has changed.
    """

    def __init__(self) -> None:
        self._printed: list[str] = []
        self._news: object = None
        self._due, self._pause_s = 0.0, _FIRST_PAUSE_S

    def __call__(self, status: Status, note: str) -> None:
        if status.done or note.startswith("fetching"):
            return
        news = (status.state, any(point.state in ("failed", "invalid") for point in status.points), note)
        if news == self._news and time.monotonic() < self._due:
            return
        lines = [*_lines(status), *filter(None, [note])]
        if lines != self._printed:
            print(markup.printable("\n".join(lines)), file=sys.stderr, flush=True)
            self._due = time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._printed, self._news = lines, news


@contextlib.contextmanager
def live(enabled: bool) -> Iterator[Show]:
    """Yield the `Show` function that suits where this process runs. Unless `enabled`, the function does nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if not enabled:
        yield lambda status, note: None
    elif hasattr(shell, "kernel"):
        yield _in_notebook(shell)
    elif not sys.stderr.isatty():
        yield _IntoPipe()
    else:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as area:

            def show(status: Status, note: str) -> None:
                lines = markup.printable("\n".join(_lines(status)))
                text = Text(lines, no_wrap=True, overflow="ellipsis")
                area.update(Group(text, Text(markup.printable(note))) if note else text, refresh=True)

            yield show
