"""Live progress, in place: in a notebook, in a terminal, or line by line into a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from slurm_bench import markup
from slurm_bench.runs.status import Status

Show = Callable[[Status, str], None]
"""Takes a status, and a note on the connection or the fetch."""
_MOST_JOBS = 12


def _lines(status: Status) -> list[str]:
    active = sorted(
        (job for job in status.jobs if job.state in ("running", "pending")), key=lambda job: job.state != "running"
    )
    head = repr(status) + (" [simulated]" if status.simulated else "")
    return [head, *(f"  {job.name} ({job.id or 'no id'}): {job.detail}" for job in active[:_MOST_JOBS])]


def _in_notebook() -> Show:
    display = sys.modules["IPython.display"].display
    handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(status: Status, note: str) -> None:
        handle.update(
            {"text/html": status._repr_html_() + markup.html_text(note), "text/plain": repr(status)}, raw=True
        )

    return show


def _into_pipe() -> Show:
    said: dict[str, tuple[str, float]] = {}

    def show(status: Status, note: str) -> None:
        for line in filter(None, [*_lines(status), "" if note.startswith("fetching") else note]):
            # A new phase is told at once, and a count that only grows every ten seconds.
            phase = line.rstrip("0123456789/")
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
        yield _in_notebook()
    elif not sys.stderr.isatty():
        yield _into_pipe()
    else:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as area:
            yield lambda status, note: area.update(
                Text(markup.printable("\n".join([*_lines(status), note]).strip())), refresh=True
            )
