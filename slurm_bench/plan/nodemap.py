"""This module draws which process runs on each node and GPU of a job."""

from html import escape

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


def _gpu_range(owner: str, owners: list[str]) -> str:
    """Return the GPUs of one process, such as "0-3". `owners` names the process on each GPU of a node."""
    first, count = owners.index(owner), owners.count(owner)
    return f"{first}-{first + count - 1}" if count > 1 else str(first)


def as_lines(session: ServerSession) -> list[str]:
    """Return a line for each node, such as "node 0: worker-0 [GPU 0-3], free [GPU 4-7], client"."""
    lines = []
    for name, owners, others in rows(session):
        used = [f"{owner or 'free'} [GPU {_gpu_range(owner, owners)}]" for owner in dict.fromkeys(owners)]
        lines.append(f"{name}: {', '.join([*used, *others])}")
    return lines


def as_html(session: ServerSession, most_nodes: int) -> str:
    def cell(owner: str) -> str:
        colour = _COLOURS.get(owner.partition("-")[0], "#9ca3af")
        return f'<td style="background:{colour};color:#fff;border:2px solid #fff">{escape(owner) or "free"}</td>'

    lines = (
        f"<tr><th>{name}</th>{''.join(map(cell, owners))}<td>{escape(', '.join(others))}</td></tr>"
        for name, owners, others in rows(session)[:most_nodes]
    )
    return f"<table>{''.join(lines)}</table>"
