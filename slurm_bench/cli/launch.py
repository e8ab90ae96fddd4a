"""Handle the commands that plan or start jobs: `plan`, `submit`, `rerun`, `profile` and `serve`."""

import signal
from argparse import Namespace
from typing import Any, NoReturn

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import clusters, follow, output, plan_views, status_views
from slurm_bench.spec.parsing.merge import parse_settings


def plan(options: Namespace) -> None:
    bench = sb.Benchmark.from_yaml(options.recipe)
    settings = parse_settings(options.set)
    planned = clusters.with_any(
        options, lambda cluster: cluster.plan(bench, only=options.only, set=settings, rehearse=options.rehearse)
    )
    if options.json:
        output.as_json(planned.to_dict())
    else:
        plan_views.plan(planned, options.commands)
    plan_views.warnings(planned.warnings, whole=options.commands or options.json)


def _report_queued(run: sb.Run, options: Namespace, alone: bool = True) -> sb.Status:
    """Print which jobs were queued and how to follow them, and return the run's status.

    Unless the run is `alone`, its JSON is left to the caller, because a command prints only one document.
    """
    status = run.status(refresh=False)
    if not options.wait and options.json and alone:
        output.as_json(status.to_dict())
    active = [job for job in status.jobs if job.id and job.state in ("pending", "running")]
    fetching = [str(job.id) for job in status.prefetch if job.id and job.state in ("pending", "running")]
    ids = markup.join_first([str(job.id) for job in active], 8)
    kind = " of a rehearsal" if status.simulated else ""
    reused = sum(point.reused for point in status.points)
    jobs = f"{markup.count(len(active), 'job')}{kind}"
    queued = f"Running {jobs} in the allocation {active[0].id}" if options.here and active else f"Queued {jobs}: {ids}"
    lines = [
        queued if active else "",
        f"First, without GPUs, job {markup.join_first(fetching, 8)} fetches what the cache lacks." if fetching else "",
        f"Reused {markup.count(reused, 'point')}." if reused else "",
        f"Run directory: {run.path}",
        f"To follow it:\n  slurm-bench wait {status_views.handle(status)}" if active and not options.wait else "",
    ]
    output.say("\n".join(filter(None, lines)), stderr=options.json or options.wait)
    return status


def _exit_code_after_queueing(status: sb.Status) -> int:
    """Return an error code if a submit limit has held a job back, since that job never runs without a `wait`."""
    return sb.ClusterError.exit_code if any(job.state == "pending" and not job.id for job in status.jobs) else 0


def submit(options: Namespace) -> int:
    benchmarks = [sb.Benchmark.from_yaml(recipe) for recipe in (options.recipe, *options.more)]
    settings = parse_settings(options.set) | ({"fail_fast": True} if options.fail_fast else {})
    arguments: dict[str, Any] = {
        "only": options.only,
        "set": settings,
        "out": options.out,
        "rehearse": options.rehearse,
        "reuse": options.reuse,
        "hold_on_failure": options.hold_on_failure,
        "here": options.here,
        "check_fit": not options.no_fit_check,
    }
    cluster = clusters.chosen(options)
    if options.more:
        return _follow_several(cluster.submit(benchmarks, **arguments), options)
    run = cluster.submit(benchmarks[0], **arguments)
    status = _report_queued(run, options)
    return follow.finish(run, run.wait(), options.json) if options.wait else _exit_code_after_queueing(status)


def _follow_several(runs: list[sb.Run], options: Namespace) -> int:
    """Report the runs of several recipes, wait for each in turn if asked to, and return the worst exit code."""
    statuses = [_report_queued(run, options, alone=False) for run in runs]
    if options.wait:
        statuses = [run.wait() for run in runs]
    if options.json:
        output.as_json([status.to_dict() for status in statuses])
    if not options.wait:
        return max(map(_exit_code_after_queueing, statuses))
    if not options.json:
        for run, status in zip(runs, statuses, strict=True):
            follow.finish(run, status, as_json=False)
    return int(any(status.state != "succeeded" for status in statuses))


def rerun(options: Namespace) -> int:
    run = sb.Run.open(options.run).rerun(
        options.points,
        set=parse_settings(options.set),
        cluster=options.cluster,
        hold_on_failure=options.hold_on_failure,
        here=options.here,
        check_fit=not options.no_fit_check,
    )
    return _report_resubmitted(run, options)


def profile(options: Namespace) -> int:
    run, roles = sb.Run.open(options.run), options.roles.split(",") if options.roles else ()
    run = run.profile(options.point, kind=options.kind, roles=roles, steps=options.steps, here=options.here)
    return _report_resubmitted(run, options)


def _report_resubmitted(run: sb.Run, options: Namespace) -> int:
    """Report what was resubmitted, wait if asked to, and return the exit code, for which only those points count."""
    message = f"Rerunning {markup.join_first(run.resubmitted, 8)}" if run.resubmitted else "Nothing to rerun."
    output.say(message, stderr=True)
    status = _report_queued(run, options)
    if not options.wait:
        return _exit_code_after_queueing(status)
    status = run.wait()
    code = follow.finish(run, status, options.json)
    failed = {point.id for point in status.points if point.state != "succeeded" or point.failed_rerun}
    return int(not failed.isdisjoint(run.resubmitted)) if run.resubmitted else code


def _interrupt(*_: object) -> NoReturn:
    """Turn a signal into `KeyboardInterrupt`. A closing terminal signals again, which must not abort the teardown."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _announce(endpoint: sb.Endpoint, options: Namespace) -> None:
    """Print where the deployment is served, and how to stop it."""
    if options.json:
        location = {"url": endpoint.url, "model": endpoint.model, "run": str(endpoint.run.path)}
        output.as_json({**location, "simulated": options.rehearse, "api_key": endpoint.api_key})
    output.banner(options.rehearse, options.json)
    how_to_stop = f"Ctrl-C frees the GPUs, as does {options.idle} without a request."
    output.say(f"{endpoint.model} is at {endpoint.url}/v1\n{how_to_stop}", stderr=options.json)
    if endpoint.api_key and not options.json:
        output.say(f"Requests need the header `Authorization: Bearer {endpoint.api_key}`.")
    output.flush()


def serve(options: Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # Each of these must free the GPUs.
        signal.signal(number, _interrupt)
    bench, cluster = sb.Benchmark.from_yaml(options.recipe), clusters.chosen(options)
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
            _announce(endpoint, options)
            job = endpoint.run.wait(progress=False, until=lambda status: False).jobs[0]
        except KeyboardInterrupt:
            output.say("Freeing the GPUs.", stderr=True)
            return 0
    output.say(job.detail or "The servers were idle, and have stopped.", stderr=True)
    return int(job.state == "failed")
