"""Check a plan against its data sets: warn of likely problems, and refuse what is certain to fail."""

import math
from collections.abc import Iterator, Mapping

from slurm_bench import markup
from slurm_bench.errors import InputError
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.resolve import build_roles
from slurm_bench.plan.validation.checks import context_length
from slurm_bench.run.datasets.stored import DataSet


def _check_file(data: DataSet) -> Iterator[str]:
    """Yield a warning for each kind of content that was ignored or estimated when the data set was read."""
    name, survey = data.origin.path.name, data.survey
    if survey.unused:
        yield f"{name}: these fields are not used: {markup.join_first([field[:40] for field in survey.unused], 10)}."
    if survey.left_out:
        why = "have no tokens, as they failed" if data.origin.block_size else "have no question with an answer"
        yield f"{name}: {survey.left_out:,} of {survey.left_out + survey.requests:,} records {why}, and are left out."
    if survey.is_estimated:
        yield f"{name}: each output length is reckoned from the recorded answer, at 4 bytes a token."


def _check_context_length(data: DataSet, point: WorkItem, plan: Plan) -> Iterator[str]:
    """Warn if the longest request exceeds the context length. Raise `InputError` if the point is certain to fail."""
    load, (tokens, line) = point.load, data.survey.longest
    context = min(filter(None, map(context_length, build_roles(point.deployment, plan.site.cluster))), default=math.inf)
    if tokens <= context:
        return
    size = f"{tokens:,}" if load.trace else f"about {tokens:,}"
    problem = (
        f"{data.origin.path}:{line}: the request has {size} tokens, and the context length is {context:,}. "
        "Raise that, remove the longest requests, or allow for them in load.tolerance.failed_requests."
    )
    is_certain = load.trace and not (load.requests or load.duration or load.tolerance.failed_requests)
    if is_certain and not plan.site.is_unchanged_rerun:
        raise InputError(problem)
    yield problem


def _check_replay_time(data: DataSet, point: WorkItem, limit_s: float) -> Iterator[str]:
    """Warn if replaying a trace exceeds the job's time limit. Raise `InputError` if the whole trace is replayed."""
    load, survey = point.load, data.survey
    share = min(1, (load.requests or survey.requests) / survey.requests)
    takes_s = min(share * survey.span_s / load.speed, load.duration or math.inf) * load.repeats
    if takes_s < limit_s:
        return
    problem = (
        f"{data.origin.path.name} takes {markup.duration(takes_s)} to replay, and the job's time limit is "
        f"{markup.duration(limit_s)}. Set load.duration, or raise load.speed or timeouts.job."
    )
    if share == 1:
        raise InputError(problem)
    yield problem


def warnings(plan: Plan, data_sets: Mapping[str, DataSet]) -> list[str]:
    """Return the warnings about a plan's data sets. Raise `InputError` for what is certain to fail."""
    messages = [warning for data in data_sets.values() for warning in _check_file(data)]
    for job in plan.jobs:
        for point in job.points:
            if data := data_sets.get(point.load.data_set_sha256 or ""):
                messages += _check_context_length(data, point, plan)
                messages += _check_replay_time(data, point, job.resources.time_limit_s)
    return list(dict.fromkeys(messages))
