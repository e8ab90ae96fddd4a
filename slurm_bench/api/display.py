"""Show the progress of a run while it is waited for: in place in a notebook or terminal, or line by line in a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from slurm_bench import markup
from slurm_bench.run.tracking.status import Status

Show = Callable[[Status, str], None]
"""A function that displays a status, with a note about the connection or the file that is being fetched."""
_MAX_JOBS = 12
"""The most jobs, and the most searches, that get a line."""
_MAX_PROCESSES = 8
"""The most starting processes of one job whose last log line is shown."""


def _lines(status: Status) -> dict[str, str]:
    """Return the lines that show a status. A line keeps its key while only counts, times and log text change."""
    active = [job for job in (*status.prefetch, *status.jobs) if job.state in ("running", "pending")]
    head = repr(status) + (" [simulated]" if status.simulated else "")
    lines = {head: head}
    for job in sorted(active, key=lambda job: job.state != "running")[:_MAX_JOBS]:
        line = f"  {job.name} ({job.id or 'no id'}): {job.detail}"
        lines[f"{job.name} {job.id} {job.phase or job.detail}"] = line
        for process, last_line in list(job.last_lines.items())[:_MAX_PROCESSES]:
            lines[f"{job.name}/{process}"] = f"    {process}: {last_line}"
    for search in [search for search in status.searches if not search.ending][:_MAX_JOBS]:
        line = f"  {search.series}, {search.where}: {search.bracket}"
        lines[line] = line
    return lines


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


def _into_pipe() -> Show:
    printed: dict[str, tuple[str, float]] = {}

    def show(status: Status, note: str) -> None:
        noted = {note: note} if note and not note.startswith("fetching") else {}
        for key, line in (_lines(status) | noted).items():
            # A new phase is printed at once, and progress within a phase at most every ten seconds.
            before, when = printed.get(key, ("", 0.0))
            if line != before and time.monotonic() - when > 10:
                printed[key] = line, time.monotonic()
                print(markup.printable(line), file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def live(enabled: bool) -> Iterator[Show]:
    """Yield the `Show` function that suits where this process runs. Unless `enabled`, the function does nothing."""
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
