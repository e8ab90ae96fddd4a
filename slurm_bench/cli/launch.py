"""The commands that start jobs, and `plan`."""

from __future__ import annotations

import shlex
import signal
from argparse import Namespace
from typing import NoReturn

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import follow, output, views
from slurm_bench.spec.parsing.merge import parse_settings


def plan(options: Namespace) -> None:
    bench = sb.Benchmark.from_yaml(options.recipe)
    cluster = sb.Cluster.load(options.cluster) if options.cluster else sb.Cluster()
    made = cluster.plan(bench, only=options.only, set=parse_settings(options.set), rehearse=options.rehearse)
    if options.json:
        output.as_json(made.to_dict())
    else:
        views.plan(made, options.brief)
    for warning in made.warnings:
        output.say(f"Warning: {warning}", "yellow", stderr=True)


def _queued(run: sb.Run, options: Namespace) -> sb.Status:
    status = run.status(refresh=False)
    if not options.wait and options.json:
        output.as_json(status.to_dict())
    active = [job for job in status.jobs if job.id and job.state in ("pending", "running")]
    fetching = [str(job.id) for job in status.prefetch if job.id and job.state in ("pending", "running")]
    ids = markup.some([str(job.id) for job in active], 8)
    kind = " of a rehearsal" if status.simulated else ""
    reused = sum(point.reused for point in status.points)
    handle = run.name if options.command == "submit" and not options.out else str(run.path)
    jobs = f"{markup.count(len(active), 'job')}{kind}"
    queued = f"Running {jobs} in the allocation {active[0].id}" if options.here and active else f"Queued {jobs}: {ids}"
    lines = [
        queued if active else "",
        f"First, without GPUs, job {markup.some(fetching, 8)} fetches what the cache lacks." if fetching else "",
        f"Reused {markup.count(reused, 'point')}." if reused else "",
        f"Run directory: {run.path}",
        f"Follow it with: slurm-bench wait {shlex.quote(handle)}" if active and not options.wait else "",
    ]
    output.say("\n".join(filter(None, lines)), stderr=options.json or options.wait)
    return status


def _code_of_queued(status: sb.Status) -> int:
    """What a submit limit has held back never runs without a `wait`, so a script must hear of it."""
    return sb.ClusterError.exit_code if any(job.state == "pending" and not job.id for job in status.jobs) else 0


def submit(options: Namespace) -> int:
    bench, cluster = sb.Benchmark.from_yaml(options.recipe), sb.Cluster.load(options.cluster)
    settings = parse_settings(options.set) | ({"fail_fast": True} if options.fail_fast else {})
    run = cluster.submit(
        bench,
        only=options.only,
        set=settings,
        out=options.out,
        rehearse=options.rehearse,
        reuse=options.reuse,
        hold_on_failure=options.hold_on_failure,
        here=options.here,
    )
    status = _queued(run, options)
    return follow.finish(run, run.wait(), options.json) if options.wait else _code_of_queued(status)


def rerun(options: Namespace) -> int:
    run = sb.Run.open(options.run).rerun(
        options.points,
        set=parse_settings(options.set),
        cluster=options.cluster,
        hold_on_failure=options.hold_on_failure,
        here=options.here,
    )
    return _resubmitted(run, options)


def profile(options: Namespace) -> int:
    run, roles = sb.Run.open(options.run), options.roles.split(",") if options.roles else ()
    return _resubmitted(
        run.profile(options.point, kind=options.kind, roles=roles, steps=options.steps, here=options.here), options
    )


def _resubmitted(run: sb.Run, options: Namespace) -> int:
    said = f"Rerunning {markup.some(run.resubmitted, 8)}" if run.resubmitted else "Nothing to rerun."
    output.say(said, stderr=True)
    status = _queued(run, options)
    if not options.wait:
        return _code_of_queued(status)
    code = follow.finish(run, run.wait(), options.json)
    newest = {row.id: row.state for row in run.results(attempts=True)}
    states = [newest[point] for point in run.resubmitted if point in newest]  # A search that succeeded has no row.
    return int(any(state != "succeeded" for state in states)) if run.resubmitted else code


def _interrupt(*_: object) -> NoReturn:
    """A closing terminal signals more than once, and the second must not cut the clean-up short."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def serve(options: Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # However we are ended, the GPUs are freed.
        signal.signal(number, _interrupt)
    bench, cluster = sb.Benchmark.from_yaml(options.recipe), sb.Cluster.load(options.cluster)
    with cluster.serve(
        bench,
        only=options.only,
        set=parse_settings(options.set),
        idle=options.idle,
        port=options.port,
        out=options.out,
        rehearse=options.rehearse,
    ) as endpoint:
        try:
            if options.json:
                output.as_json(
                    {
                        "url": endpoint.url,
                        "model": endpoint.model,
                        "run": str(endpoint.run.path),
                        "simulated": options.rehearse,
                        "api_key": endpoint.api_key,
                    }
                )
            output.banner(options.rehearse, options.json)
            output.say(
                f"{endpoint.model} is at {endpoint.url}/v1\n"
                f"Ctrl-C frees the GPUs, as does {options.idle} without a request.",
                stderr=options.json,
            )
            if endpoint.api_key and not options.json:
                output.say(f"Requests need the header `Authorization: Bearer {endpoint.api_key}`.")
            output.flush()
            job = endpoint.run.wait(progress=False, until=lambda status: False).jobs[0]
        except KeyboardInterrupt:
            output.say("Freeing the GPUs.", stderr=True)
            return 0
    output.say(job.detail or "The servers were idle, and have stopped.", stderr=True)
    return int(job.state == "failed")
