"""Run lm-eval against the servers, and check its score against `accuracy.min`."""

from dataclasses import replace
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.contract import events
from slurm_bench.contract.plan import AccuracyPlan
from slurm_bench.contract.results import Caveat, PointResult, Progress, Score
from slurm_bench.node.supervisor.measuring.clients import Clients


def read_score(folder: Path, plan: AccuracyPlan) -> Score:
    """Return the score in lm-eval's latest report. Raise a fault if the report does not have the plan's metric."""
    reports = sorted(folder.rglob("results_*.json"))
    report = (files.read_json(reports[-1]) if reports else None) or {}
    scores = report.get("results", {}).get(plan.task, {})
    numbers = [name for name, value in scores.items() if isinstance(value, (int, float))]
    names = [name for name in numbers if "," in name and "_stderr" not in name]
    name = next((name for name in names if plan.metric in (None, name, name.partition(",")[0])), None)
    if name is None:
        available = ", ".join(names) or "nothing"
        raise Fault("client", f"lm-eval reported no {plan.metric or 'score'} for {plan.task}. It has: {available}.")
    reported_stderr = scores.get(name.replace(",", "_stderr,", 1))
    stderr = reported_stderr if isinstance(reported_stderr, float) else None
    samples = report.get("n-samples", {}).get(plan.task, {}).get("effective")
    return Score(plan.task, plan.min, plan.override, score=scores[name], metric=name, stderr=stderr, samples=samples)


def unscored(plan: AccuracyPlan, fault: Fault) -> Score:
    """Return the record of an evaluation that a fault has left without a score."""
    return Score(plan.task, plan.min, plan.override, problem=fault.to_error().message)


def evaluate(clients: Clients, plan: AccuracyPlan, folder: Path) -> Score:
    """Run lm-eval in `folder` and return its score. If lm-eval itself fails, the score records the problem."""
    if plan.process is None:
        return Score(plan.task, plan.min, plan.override, skipped=True)
    allocation = clients.servers.allocation
    allocation.event(events.AccuracyStarted())
    try:
        clients.telemetry.begin()
        command = clients.run(plan.process, folder, Progress(f"evaluating {plan.task}"))
        score = replace(read_score(folder, plan), argv=command.argv)
    except Fault as fault:
        if fault.kind not in ("client", "image"):
            raise
        score = unscored(plan, fault)
    finally:
        clients.telemetry.close("accuracy")
    allocation.event(events.AccuracyEnded(score.score))
    return score


def with_score(result: PointResult, score: Score) -> PointResult:
    """Return the result with its accuracy score. It becomes invalid if the score is missing or below the floor."""
    result = replace(result, accuracy=score)
    if score.skipped:
        return result.with_caveats([Caveat("accuracy", f"{score.task} was not run: a simulator knows no answers.")])
    if score.score is None:
        problem = f"{score.task} could not be scored, so the output is unchecked. {score.problem}"
    elif score.min is not None and score.score < score.min:
        problem = f"{score.task} scored {score.score:.3f} ({score.metric}), below the floor of {score.min:g}."
    else:
        return result
    if score.min is None:
        return result.with_caveats([Caveat("accuracy", problem)])
    if result.state != "succeeded":
        return result
    return replace(result, state="invalid", error=Fault("accuracy", problem).to_error())
