"""Which flags pin a model's revision, and which paths a result's identity covers."""

import json
from itertools import pairwise

import pytest

import slurm_bench as sb
from slurm_bench.plan.site import Site
from slurm_bench.run.submitting import planning
from tests.helpers.support import bench, plan

MODEL, DRAFT = "a" * 40, "b" * 40
SGLANG_DRAFT = {"speculative-draft-model-path": "org/draft"}


def pinned(engine, *changes):
    site = Site(sb.Cluster(), rehearse=False, revisions={"org/model": MODEL, "org/draft": DRAFT})
    return planning.plan_for(bench({"deployment.engine": engine}, *changes), site)[0]


def revision_flags(made):
    argv = made.jobs[0].processes[0]["argv"]
    return {flag[2:]: value for flag, value in pairwise(argv) if flag.endswith("revision")}


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ({}, {"revision": MODEL}),
        ({"args": {"revision": "v2"}}, {"revision": "v2"}),
        ({"args": {"tokenizer": "org/other"}}, {"revision": MODEL, "tokenizer-revision": "main"}),
        ({"args": {"hf-config-path": "org/other"}}, {}),
        ({"kind": "sglang"}, {"revision": MODEL}),
        ({"kind": "sglang", "args": {"tokenizer-path": "org/other"}}, {}),
        ({"kind": "sglang", "args": SGLANG_DRAFT}, {}),
        (
            {"kind": "sglang", "args": {"speculative-draft-model-revision": "v2"}},
            {"speculative-draft-model-revision": "v2"},
        ),
        (
            {"kind": "sglang", "version": "1.0.1", "args": SGLANG_DRAFT},
            {"revision": MODEL, "speculative-draft-model-revision": DRAFT},
        ),
    ],
)
def test_a_pin_is_passed_only_where_it_reaches_no_other_repository_and_the_user_gave_none(engine, flags):
    assert revision_flags(pinned(engine)) == flags


@pytest.mark.parametrize(
    ("config", "revision"),
    [({"model": "org/draft"}, DRAFT), ({"model": "org/draft", "revision": "v2"}, "v2"), ({"method": "mtp"}, MODEL)],
)
def test_vllms_draft_model_is_pinned_inside_its_speculative_config(config, revision):
    argv = pinned({"args": {"speculative-config": config}}).jobs[0].processes[0]["argv"]
    assert json.loads(argv[argv.index("--speculative-config") + 1]) == {**config, "revision": revision}


def test_dynamo_gets_no_pin_because_it_fetches_by_name():
    assert revision_flags(pinned({}, {"deployment.router": "dynamo"})) == {}


def test_a_pin_changes_no_point_id():
    assert pinned({}).points[0].id == plan().points[0].id


def test_a_containers_paths_are_followed_to_the_nodes_and_those_in_its_image_are_left_out():
    args = {"tokenizer": "/m/tokenizer", "speculative-config": {"model": "/m/draft"}, "chat-template": "/m/chat.jinja"}
    engine = {"args": args, "setup": "sh /m/patch.sh /opt/in-image.py >/m/out.json"}
    made = plan({"deployment.engine": engine}, runtime="docker", mounts=["/data:/m"], models={"org/model": "/m/main"})
    (worker,) = made.jobs[0].for_node().task.sessions[0].dependencies
    assert {location.name: location.path for location in worker.locations} == {
        "weights.org/model": "/data/main",
        "weights./m/draft": "/data/draft",
        "weights./m/tokenizer": "/data/tokenizer",
        "mounts./data": "/data",
    }
    assert worker.named_paths == ["/data/patch.sh", "/data/chat.jinja"]


def test_a_router_outside_a_container_is_identified_as_the_engine_is():
    session = plan({"deployment.workers.count": 2}).jobs[0].for_node().task.sessions[0]
    assert [one.program.name for one in session.dependencies] == ["engine", "router"]
