"""Live progress, in place: in a notebook, in a terminal, or line by line into a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from slurm_bench import markup
from slurm_bench.run.tracking.status import Status

Show = Callable[[Status, str], None]
"""Takes a status, and a note on the connection or the fetch."""
_MOST_JOBS = 12
_MOST_PROCESSES = 8


def _lines(status: Status) -> dict[str, str]:
    """Each under a key that stays the same while only counts, times and log lines change."""
    active = [job for job in (*status.prefetch, *status.jobs) if job.state in ("running", "pending")]
    head = repr(status) + (" [simulated]" if status.simulated else "")
    lines = {head: head}
    for job in sorted(active, key=lambda job: job.state != "running")[:_MOST_JOBS]:
        line = f"  {job.name} ({job.id or 'no id'}): {job.detail}"
        lines[f"{job.name} {job.id} {job.phase or job.detail}"] = line
        for process, said in list(job.last_lines.items())[:_MOST_PROCESSES]:
            lines[f"{job.name}/{process}"] = f"    {process}: {said}"
    for search in [search for search in status.searches if not search.ending][:_MOST_JOBS]:
        line = f"  {search.series}, {search.where}: {search.bracket}"
        lines[line] = line
    return lines


def _in_notebook(shell: Any) -> Show:
    display = sys.modules["IPython.display"].display
    handle = display({"text/plain": ""}, raw=True, display_id=True)
    shown: Status | None = None

    def after_cell(ran: Any) -> None:
        """A cell that ends in `wait()` shows what that returns, so the live copy goes."""
        shell.events.unregister("post_run_cell", after_cell)
        if ran and shown is not None and ran.result is shown:
            handle.update({"text/plain": ""}, raw=True)

    shell.events.register("post_run_cell", after_cell)

    def show(status: Status, note: str) -> None:
        nonlocal shown
        shown = status
        handle.update(
            {"text/html": status._repr_html_() + markup.html_text(note), "text/plain": repr(status)}, raw=True
        )

    return show


def _into_pipe() -> Show:
    said: dict[str, tuple[str, float]] = {}

    def show(status: Status, note: str) -> None:
        noted = {note: note} if note and not note.startswith("fetching") else {}
        for phase, line in (_lines(status) | noted).items():
            # A new phase is told at once, and what only goes on every ten seconds.
            before, when = said.get(phase, ("", 0.0))
            if line != before and time.monotonic() - when > 10:
                said[phase] = line, time.monotonic()
                print(markup.printable(line), file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def live(enabled: bool) -> Iterator[Show]:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if not enabled:
        yield lambda status, note: None
    elif hasattr(shell, "kernel"):
        yield _in_notebook(shell)
    elif not sys.stderr.isatty():
        yield _into_pipe()
    else:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as area:

            def show(status: Status, note: str) -> None:
                lines = markup.printable("\n".join(_lines(status).values()))
                text = Text(lines, no_wrap=True, overflow="ellipsis")
                area.update(Group(text, Text(markup.printable(note))) if note else text, refresh=True)

            yield show
