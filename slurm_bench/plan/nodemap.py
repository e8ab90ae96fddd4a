"""This module draws which process runs on each node and GPU of a job."""

from html import escape

from slurm_bench import markup
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.sessions import ServerSession

_COLOURS = {"worker": "#0f766e", "prefill": "#1d4ed8", "decode": "#7e22ce"}


def rows(session: ServerSession) -> list[tuple[str, list[str], list[str]]]:
    """Return for each node its name, the process on each GPU (empty if none), and the processes without a GPU."""
    result = []
    for node in range(session.nodes):
        here = [process for process in session.servers if node in process.nodes]
        owners = {gpu: process.name for process in here if process.held_gpus for gpu in process.gpus}
        others = [process.name for process in here if not process.held_gpus] + (["client"] if node == 0 else [])
        by_gpu = [owners.get(gpu, "") for gpu in range(session.roles[0].hardware.gpus_per_node)]
        result.append((f"node {node}", by_gpu, others))
    return result


def title(job: Job) -> str:
    counts = ((job.nodes, "node"), (job.gpus, "GPU"), (len(job.points), "point"))
    return f"Job {job.name}: " + ", ".join(markup.count(*pair) for pair in counts)


def as_html(job: Job) -> str:
    def cell(owner: str) -> str:
        colour = _COLOURS.get(owner.partition("-")[0], "#9ca3af")
        return f'<td style="background:{colour};color:#fff;border:2px solid #fff">{escape(owner) or "free"}</td>'

    parts = [markup.html_text(title(job))]
    for session in job.sessions:
        lines = (
            f"<tr><th>{name}</th>{''.join(map(cell, owners))}<td>{escape(', '.join(others))}</td></tr>"
            for name, owners, others in rows(session)
        )
        parts.append(f"<table>{''.join(lines)}</table>")
    points = [
        (point.id, point.label, point.concurrency, point.load.isl or "", point.load.osl or "")
        for point in job.points[:50]
    ]
    return "".join(parts) + markup.html_table(("point", "series", "concurrency", "ISL", "OSL"), points)
