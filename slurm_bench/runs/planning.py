"""The planner is pure. This reads the files that it needs: the job script's body, and prompts."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import shipped
from slurm_bench.contract.paths import RunPaths
from slurm_bench.errors import InputError
from slurm_bench.plan.planner import Plan, make_plan
from slurm_bench.plan.processes import Site
from slurm_bench.runs import api_key, pins
from slurm_bench.spec import expand, yamlio
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.load import PointLoad

_MAX_PROMPT_BYTES = 200_000_000


def site_for(cluster: ClusterSpec, rehearse: bool) -> Site:
    if cluster.scheduler == "local" and not cluster.python:
        cluster = cluster.model_copy(update={"python": sys.executable})
    return Site(cluster, rehearse)


def script_body(cluster: ClusterSpec) -> str:
    if not cluster.template:
        return shipped.template("job.sh")
    body = yamlio.read_text(cluster.template)
    if "{{supervisor}}" not in body.replace(" ", ""):
        raise InputError(
            f"{cluster.template}: a job template must hold {{{{ supervisor }}}}, the line that runs the job."
        )
    return body


def _prompt_line(line: str, load: PointLoad) -> dict[str, Any]:
    data = json.loads(line)
    if not isinstance(data, dict) or not (
        isinstance(data.get("prompt"), str) or isinstance(data.get("messages"), list)
    ):
        raise ValueError('each line must be an object with "prompt" (text) or "messages" (a list)')
    if "prompt" not in data and load.api != "chat":
        raise ValueError('"messages" needs load.api: chat')
    length = data.get("osl", data.get("max_tokens"))
    if not (type(length) is int and length > 0) and (length is not None or not load.osl):
        given = "not given" if length is None else f"{json.dumps(length):.40}"
        kind = ", which is text" if isinstance(length, str) else ""
        raise ValueError(f'"osl" is {given}{kind}; it must be a whole number above 0, here or in the load')
    return {
        key: value
        for key, value in {"prompt": data.get("prompt"), "messages": data.get("messages"), "osl": length}.items()
        if value is not None
    }


def read_prompts(path: Path, load: PointLoad) -> bytes:
    """The file's prompts in one spelling, so that line ends and blank lines change no point's id."""
    lines = []
    for number, line in enumerate(yamlio.read_text(path, _MAX_PROMPT_BYTES).split("\n"), 1):
        try:
            lines += [json.dumps(_prompt_line(line, load), sort_keys=True)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{number}: the line is not JSON: {error.msg}.") from None
        except ValueError as error:
            raise InputError(f"{path}:{number}: {error}.") from None
        except RecursionError:
            raise InputError(f"{path}:{number}: the line is nested too deeply to be a prompt.") from None
    if not lines:
        raise InputError(f"{path}: the file holds no prompts.")
    return "\n".join(lines).encode()


def cases_for(
    bench: Benchmark, settings: Mapping[str, Any], stored: RunPaths | None = None
) -> tuple[list[expand.Case], dict[str, bytes]]:
    """The cases, and the prompt files that they use, by hash. `stored` is a run with its own copies."""
    cases, inputs = expand.expand(bench, settings), {}
    digests: dict[Any, str] = {}
    for at, case in enumerate(cases):
        if not (name := case.load.prompts):
            continue
        key = (name, case.load.api, bool(case.load.osl))
        pinned = None if "load.prompts" in settings else case.load.prompts_sha256
        if key not in digests:
            beside = Path(name).expanduser() if "load.prompts" in settings else bench.source.find(name)
            content = read_prompts(stored.prompts(pinned) if stored and pinned else beside, case.load)
            digests[key] = hashlib.sha256(content).hexdigest()
            inputs[digests[key]] = content
        if pinned not in (None, digests[key]):
            raise InputError(
                f"{name} has changed since load.prompts_sha256 was recorded. Restore it, or remove that field."
            )
        cases[at] = replace(case, load=case.load.model_copy(update={"prompts_sha256": digests[key]}))
    return cases, inputs


def plan_for(
    bench: Benchmark,
    site: Site,
    only: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    stored: RunPaths | None = None,
) -> tuple[Plan, dict[str, bytes]]:
    bench, settings, key = api_key.withdraw(bench, settings or {})
    bench = expand.override(bench, settings)
    cases, inputs = cases_for(bench, settings, stored)
    plan = make_plan(bench, cases, site, script_body(site.cluster), only, settings)
    return replace(plan, api_key=key), inputs


def plan_to_run(
    bench: Benchmark, site: Site, only: Sequence[str], settings: Mapping[str, Any] | None
) -> tuple[Plan, dict[str, bytes]]:
    """With each image's tag held at the digest that it has now."""
    planned = plan_for(bench, site, only, settings)
    pinned = pins.from_registries(site, planned[0].jobs)
    return planned if pinned == site else plan_for(bench, pinned, only, settings)
