"""Services, the recipe's own files, and offloaded caches, as they are planned."""

import json
import re

import pytest

import slurm_bench as sb
from tests.helpers.support import bench, by_name, flag, plan

STORE = {"deployment.services.store.command": "master --port {port} --metrics={metrics_port}"}
SPLIT = {"deployment": {"prefill": {"tp": 8}, "decode": {"tp": 4}, "transfer": "nixl"}}


def processes(*changes, **cluster):
    return by_name(plan(*changes, **cluster).jobs[0])


def test_args_variables_and_files_name_a_services_address_and_a_script_keeps_its_own_braces():
    engine = {
        "args": {"store": "{store.host}:{store.port}", "format": "{other}"},
        "env": {"METRICS": "{store.metrics_port}", "HERE": "{host}", "CONFIG": "{files}/a.json"},
        "files": {"a.json": {"at": "{store.host}", "port": "{store.port}"}, "b.py": "f'{host} {self.port}' ${files}"},
    }
    decode = processes(STORE, SPLIT, {"deployment.engine": engine})["decode-0"]
    assert (flag(decode, "--store"), flag(decode, "--format")) == ("<<host:0>>:<<port:store-0.port>>", "{other}")
    wanted = ["<<port:store-0.metrics_port>>", "<<host:1>>", "<<path:out>>/files/a.json"]
    assert [decode["env"][name] for name in engine["env"]] == wanted
    assert '"at": "<<host:0>>"' in decode["files"]["files/a.json"]
    assert decode["files"]["files/b.py"] == engine["files"]["b.py"] and decode["needs"] == ["store-0"]


def test_without_services_or_files_braces_are_only_text():
    assert (
        processes({"deployment.engine.env.FORMAT": "{host} {files}"})["worker-0"]["env"]["FORMAT"] == "{host} {files}"
    )


def test_a_service_of_each_node_is_named_by_that_nodes_workers_and_holds_no_gpu():
    changes = {
        "deployment.services.cache": {"command": "cache {port} {store.port}", "per_node": True, "sees_gpus": True},
        "deployment.engine.env.CACHE": "{cache.host}:{cache.port}",
    }
    (job,) = plan(STORE, SPLIT, changes, runtime="docker").jobs
    found = by_name(job)
    assert found["decode-0"]["env"]["CACHE"] == "<<host:1>>:<<port:cache-1.port>>"
    assert (found["cache-1"]["gpus"], found["cache-1"]["needs"], job.gpus) == ([0, 1, 2, 3], ["store-0"], 12)
    assert found["cache-1"]["image"] == "org/engine:1" and found["decode-0"]["needs"] == ["store-0", "cache-1"]


def test_a_service_and_a_file_are_part_of_the_point_and_a_label_is_not():
    changes = ({}, STORE, {"deployment.engine.files.a": "1"}, {"deployment.engine.files.a": "2"})
    assert len({plan(change).points[0].id for change in changes}) == 4
    assert plan({"deployment.model_prefix": "x"}).points[0].id == plan().points[0].id
    assert not bench(STORE).with_({"deployment.services.store": None}).deployment.services


@pytest.mark.parametrize(
    ("services", "other", "reason"),
    [
        ({"a": {"command": "a", "needs": "b"}, "b": {"command": "b {a.host}"}}, {}, "circle: a needs b needs a"),
        ({"a": {"command": "a", "needs": "a"}}, {}, "circle: a needs a"),
        ({"store": {"command": "a", "needs": "stor"}}, {}, 'Did you mean "store"'),
        ({"store": {"command": "a {port}"}}, {"env": {"A": "{stor.port}"}}, 'Did you mean "store.port"'),
        ({"store": {"command": "a"}}, {"args": {"a": "{store.port}"}}, "which no service has"),
        ({}, {"env": {"A": "{store.host}"}}, "Add it under deployment.services"),
        ({"store": {"command": "a {port}"}}, {"args": {"a": {"store.port": None}}}, "Put it in quotes"),
        ({"store": {"command": "a", "health": "/health"}}, {}, "which the command does not have"),
        ({"store": {"command": "a", "ready_line": "("}}, {}, "not a regular expression"),
        ({"decode": {"command": "a"}}, {}, "is the name of a role"),
        ({"../a": {"command": "a"}}, {}, "is not a name for a service"),
        ({}, {"files": {"../a": "b"}}, "is not a name such as store.json"),
    ],
)
def test_services_that_could_never_start_and_names_that_stand_for_nothing_are_refused(services, other, reason):
    with pytest.raises(sb.InputError, match=re.escape(reason)):
        plan({"deployment": {"services": services, "engine": other}})


def connectors(*changes):
    config = json.loads(flag(processes(SPLIT, *changes)["prefill-0"], "--kv-transfer-config"))
    return config["kv_connector_extra_config"]["connectors"]


STORE_CONNECTOR = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}


def test_vllms_offloading_stands_beside_the_transfer_and_not_in_its_place():
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    assert connectors({"deployment.prefill.args.kv-transfer-config": STORE_CONNECTOR}) == [nixl, STORE_CONNECTOR]
    shorthand = {"deployment.prefill.args.kv-offloading-size": 2}
    assert connectors(shorthand)[1]["kv_connector_extra_config"] == {"cpu_bytes_to_use": 2**31}
    assert "--kv-offloading-size" not in processes(SPLIT, shorthand)["prefill-0"]["argv"]
    assert "--kv-offloading-size" in processes({"deployment.engine.args.kv-offloading-size": 2})["worker-0"]["argv"]


def test_the_transfer_in_a_users_multi_connector_gets_its_ports():
    parts = [STORE_CONNECTOR, {"kv_connector": "MoRIIOConnector"}]
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": parts}}
    store, mori = connectors({"deployment.transfer": "mori", "deployment.engine.args.kv-transfer-config": multi})
    assert store == STORE_CONNECTOR and "notify_port" in mori["kv_connector_extra_config"]


def test_atoms_offloading_stands_beside_the_transfer():
    engine = {"kind": "atom", "args": {"kv-transfer-config": {"kv_connector": "lmcache_offload", "kv_role": "offload"}}}
    prefill = processes(SPLIT, {"deployment": {"engine": engine, "transfer": "mooncake"}})["prefill-0"]
    kinds = re.findall(r'"kv_connector":"(\w+)"', flag(prefill, "--kv-transfer-config"))
    assert kinds == ["multi", "mooncake", "lmcache_offload"]


def test_hicaches_storage_is_flushed_too():
    engine = {"kind": "sglang", "args": {"enable-hierarchical-cache": True, "hicache-storage-backend": "file"}}
    assert "storage" in processes({"deployment.engine": engine})["worker-0"]["routes"]["flush_offloaded"]
    assert "flush_offloaded" not in processes({"deployment.engine.kind": "sglang"})["worker-0"]["routes"]


@pytest.mark.parametrize(("args", "warned"), [({}, True), ({"enable-prefix-caching": False}, False)])
def test_prompts_that_another_client_sends_again_are_warned_of_where_a_cache_cannot_be_emptied(args, warned):
    load = {"client": {"kind": "aiperf", "scenario": "agentx"}, "duration": "1h"}
    changes = {"deployment.engine": {"kind": "atom", "args": args}, "load": load}
    assert any("cannot be emptied" in warning for warning in plan(changes).warnings) == warned
