"""Which processes listen beyond their node, and which ask for the job's key."""

import json

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.contract.placeholders import API_KEY, LOOPBACK
from tests.helpers.support import SPLIT, by_name, flag, plan

SGLANG = {"deployment.engine.kind": "sglang"}
TWO_NODES = {"deployment.workers": {"count": 2, "tp": 8}}
DYNAMO = {"deployment.router": "dynamo", "deployment.transfer": "nixl"}
TOKENIZERS = {"deployment.engine.args.tokenizer-worker-num": 32}
NO_KEY = {"deployment.engine.args.api-key": False}


def processes(*changes):
    return by_name(plan(*changes).jobs[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"engine.kind": "vllm", "workers": {"count": 2, "dp": 2}},
        {"engine.kind": "vllm", "transfer": "mori"},
        {"engine.kind": "vllm", "transfer": "nixl"},
        {"engine.kind": "vllm", "transfer": "mooncake"},
        {"engine.kind": "vllm", "transfer": "nixl", "router": {"kind": "dynamo", "request_plane": "nats"}},
        {"engine.kind": "sglang", "workers": {"dp": 8}},
        {"engine.kind": "sglang", "transfer": "mori"},
        {"engine.kind": "sglang", "transfer": "nixl", "router": "dynamo"},
        {"engine.kind": "trtllm", "hardware": "b200", "transfer": "ucx"},
        {"engine.kind": "atom", "transfer": "mooncake"},
        {"services.store.command": "store --bind {host} --port {port}"},
    ],
    ids=str,
)
def test_nothing_in_a_job_on_one_node_is_given_the_nodes_address(changes):
    roles = {"prefill": {}, "decode": {}} if "transfer" in changes else {}
    found = processes({f"deployment.{path}": value for path, value in {**roles, **changes}.items()})
    assert {process["node"] for process in found.values()} == {0}
    assert "<<host:" not in json.dumps(found) and "0.0.0.0" not in json.dumps(found)


def test_across_nodes_only_a_worker_that_is_called_from_another_node_listens_beyond_its_own():
    found = processes(TWO_NODES)
    hosts = [flag(found[name], "--host") for name in ("router-0", "worker-0", "worker-1")]
    assert hosts == [LOOPBACK, LOOPBACK, "<<host:1>>"]
    env = found["worker-1"]["env"]
    assert (env["VLLM_HOST_IP"], env["NCCL_SOCKET_IFNAME"], env["GLOO_SOCKET_IFNAME"]) == (LOOPBACK, "lo", "lo")


def test_sglangs_unpickling_sockets_leave_a_node_only_if_the_worker_does():
    found = processes(SGLANG, {"deployment": {"prefill": {"dp": 8}, "decode": {"dp": 8}}})
    assert flag(found["decode-0"], "--dist-init-addr").startswith(LOOPBACK)
    assert "--dist-init-addr" not in found["prefill-0"]["argv"]
    wide = processes(SGLANG, {"deployment.workers.dp": 16})["worker-0"]
    assert flag(wide, "--dist-init-addr").startswith("<<host:0>>")
    assert wide["env"]["SGLANG_ZMQ_ALLOWED_PEERS"] == f"{LOOPBACK},<<host:0>>,<<host:1>>"


def test_the_default_key_reaches_the_workers_the_router_and_the_client():
    found = processes(SPLIT, {"load.client": "aiperf"})
    assert {flag(process, "--api-key") for process in found.values()} == {API_KEY}
    worker, client = processes({"load.client": "vllm-bench"}).values()
    assert worker["env"]["VLLM_API_KEY"] == client["env"]["OPENAI_API_KEY"] == API_KEY
    assert flag(worker, "--middleware") == "slurm_bench_guard.RequireKey"


@pytest.mark.parametrize("changes", [[TWO_NODES], [SPLIT], [SPLIT, DYNAMO]], ids=["vllm", "sglang", "dynamo"])
def test_api_key_false_turns_the_key_off(changes):
    (job,) = plan(*changes, NO_KEY).jobs
    assert not job.task.needs_api_key and API_KEY not in json.dumps(job.processes)


@pytest.mark.parametrize(("version", "has_key"), [("0.5.12", False), (None, False), ("1.0.1", True)])
def test_several_tokenizer_workers_get_the_default_key_only_from_sglang_1(version, has_key):
    found = processes(
        SPLIT, TOKENIZERS, {"deployment.engine.image": "org/engine", "deployment.engine.version": version}
    )
    assert {"--api-key" in found[name]["argv"] for name in ("prefill-0", "decode-0", "router-0")} == {has_key}


def test_a_key_that_was_asked_for_is_refused_where_sglang_would_not_start():
    with pytest.raises(sb.InputError, match=r"tokenizer-worker-num.*refuses or ignores the key"):
        plan(SPLIT, TOKENIZERS, {"deployment.engine": {"version": "0.5.12", "args": {"api-key": True}}})


@pytest.mark.parametrize("name", shipped.recipes())
def test_no_shipped_recipe_has_a_router_beyond_loopback(name):
    for job in sb.Cluster().plan(name).jobs:
        assert all(LOOPBACK in process["url"] for process in job.processes if process["role"] == "router")


@pytest.mark.parametrize(
    ("client", "is_required"),
    [
        ({"command": "load {url}"}, False),
        ({"command": "load {url}", "args": {"api-key": True}}, True),
        ({"command": ["sh", "-c", "load {url} $OPENAI_API_KEY"]}, True),
    ],
)
def test_a_custom_client_must_send_the_key_only_if_its_recipe_shows_that_it_does(client, is_required):
    worker = processes({"load.client": {"kind": "custom", **client}})["worker-0"]
    assert ("VLLM_API_KEY" in worker["env"]) == is_required and "--middleware" in worker["argv"]


def test_dynamos_control_ports_are_on_loopback_and_its_services_ask_for_credentials():
    found = processes(SPLIT, DYNAMO, {"deployment.router": {"kind": "dynamo", "event_plane": "nats"}})
    assert flag(found["router-0"], "--http-host") == LOOPBACK
    for name in ("prefill-0", "decode-0", "decode-1"):
        env = found[name]["env"]
        assert (env["DYN_SYSTEM_HOST"], env["ETCD_AUTH_PASSWORD"], env["NATS_AUTH_TOKEN"]) == (
            LOOPBACK,
            API_KEY,
            API_KEY,
        )
    assert [process["node"] for process in found.values() if process["role"] == "gate"] == [1, 2]
