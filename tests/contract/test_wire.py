import json

import pytest

from slurm_bench.contract import events, login, wire
from slurm_bench.contract.plan import JobPlan
from slurm_bench.contract.results import PointResult
from slurm_bench.contract.search import LoadEstimates, Trial, TrialKind
from tests.helpers.support import SPLIT, plan


def test_the_supervisor_reads_the_plan_that_the_planner_made():
    changes = {"accuracy.task": "gsm8k_reasoning", "load.client": "aiperf"}
    made = plan(SPLIT, changes, runtime="pyxis").jobs[0].for_node()
    assert wire.decode(JobPlan, json.loads(json.dumps(wire.encode(made)))) == made


def test_an_answer_has_the_type_that_its_request_names():
    answer = login.Query({}).read_response({"job": {"state": "RUNNING", "progress": {"phase": "measuring", "done": 3}}})
    assert answer["job"].progress.done == 3


@pytest.mark.parametrize(
    "data", [None, [], {"id": "a"}, {"id": "a", "attempt": 1, "state": "", "simulated": 0, "error": 3}]
)
def test_data_of_another_shape_is_refused(data):
    with pytest.raises(ValueError, match="not a PointResult"):
        wire.decode(PointResult, data)


def test_events_that_are_damaged_or_from_a_later_release_are_passed_over():
    lines = [{"time": 1, "event": "yet_to_come"}, {"time": 2, "event": "point_ended"}, {"event": "idle"}]
    lines.append({**events.PointStarted("p").to_line(), "time": 3, "yet_to_come": True})
    assert [(event, event.time) for event in events.read(lines)] == [(events.PointStarted("p"), 3)]


def test_a_field_is_stored_under_the_key_that_released_runs_have():
    trial = Trial(4, LoadEstimates(ran_to_end=True), TrialKind.COARSE)
    stored = json.loads(json.dumps(wire.encode(trial)))
    assert (stored["purpose"], stored["reading"]["is_whole"]) == ("scout", True)
    assert wire.decode(Trial, stored).kind is TrialKind.COARSE


def test_a_task_of_an_unknown_kind_is_no_plan():
    stored = wire.encode(plan().jobs[0].for_node())
    with pytest.raises(ValueError, match="not a JobPlan"):
        wire.decode(JobPlan, {**stored, "task": {"kind": "later"}})
