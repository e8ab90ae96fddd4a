"""Run lm-eval against the servers, and hold its score to the floor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import files
from .faults import Fault
from .measure import Meter


def read_score(folder: Path, task: str, metric: str | None) -> dict[str, Any]:
    reports = sorted(folder.rglob("results_*.json"))
    report = (files.read_json(reports[-1]) if reports else None) or {}
    scores = report.get("results", {}).get(task, {})
    names = [
        name
        for name, value in scores.items()
        if "," in name and "_stderr" not in name and isinstance(value, (int, float))
    ]
    name = next((name for name in names if metric in (None, name, name.partition(",")[0])), None)
    if name is None:
        raise Fault(
            "client", f"lm-eval reported no {metric or 'score'} for {task}. It has: {', '.join(names) or 'nothing'}."
        )
    error = scores.get(name.replace(",", "_stderr,", 1))
    samples = report.get("n-samples", {}).get(task, {}).get("effective")
    return {
        "metric": name,
        "score": scores[name],
        "stderr": error if isinstance(error, float) else None,
        "samples": samples,
    }


def evaluate(meter: Meter, task: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The score, or under `problem` why there is none."""
    result = {"task": task["task"], "min": task["min"], "override": task["override"], "score": None, "problem": None}
    if task["process"] is None:
        return {**result, "skipped": True}
    meter.job.event("accuracy_started")
    try:
        meter.telemetry.begin("accuracy")
        command = meter.run_command(task["process"], folder, f"evaluating {task['task']}", None)
        result |= {**read_score(folder, task["task"], task["metric"]), "argv": command["argv"]}
    except Fault as fault:
        if fault.kind not in ("client", "image"):
            raise
        result["problem"] = fault.to_dict()["message"]
    finally:
        meter.telemetry.close()
    meter.job.event("accuracy_ended", score=result["score"])
    return result


def apply(result: dict[str, Any], accuracy: dict[str, Any]) -> None:
    """Put the score in a point's result, which becomes invalid if it is below the floor or missing."""
    result["accuracy"] = accuracy
    task, score, floor = accuracy["task"], accuracy["score"], accuracy["min"]
    if accuracy.get("skipped"):
        result["warnings"].append(f"{task} was not run: a simulator knows no answers.")
        return
    if score is None:
        problem = f"{task} could not be scored, so the output is unchecked. {accuracy['problem']}"
    elif floor is not None and score < floor:
        problem = f"{task} scored {score:.3f} ({accuracy['metric']}), below the floor of {floor:g}."
    else:
        return
    if floor is None:
        result["warnings"].append(problem)
    elif result["state"] == "succeeded":
        result.update(state="invalid", error=Fault("accuracy", problem).to_dict())
