"""The importers keep as many front ends as srt-slurm starts, and its dedicated node."""

import pytest

import slurm_bench as sb
from tests.helpers.importing import BASE, imported, write


def recipe(decode_nodes=4, **sections):
    resources = {"gpu_type": "gb200", "prefill_nodes": 1, "prefill_workers": 1}
    resources |= {"decode_nodes": decode_nodes, "decode_workers": decode_nodes}
    flags = {"prefill": {"tp-size": 4}, "decode": {"tp-size": 4}}
    return {**BASE, "resources": resources, "backend": {"sglang_config": flags}, **sections}


@pytest.mark.parametrize(
    ("decode_nodes", "frontend", "count"),
    [
        (1, {}, 1),
        (4, {}, 4),
        (16, {}, 10),
        (16, {"num_additional_frontends": 2}, 3),
        (16, {"num_additional_frontends": 0}, 1),
        (16, {"enable_multiple_frontends": False, "num_additional_frontends": 2}, 1),
        (4, {"type": "sglang"}, 4),
        (4, {"dedicated_node": True}, 5),
    ],
)
def test_there_is_a_front_end_for_each_workers_node_without_nginx_up_to_ten_by_default(decode_nodes, frontend, count):
    notes, deployment, processes = imported("r.yaml", recipe(decode_nodes, frontend=frontend))
    assert deployment.router.count == count == sum(name.startswith("router") for name in processes)
    assert ("share the first node" in notes) == (count > 1)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, False),
        ({"infra": {"etcd_nats_dedicated_node": False}}, False),
        ({"infra": {"etcd_nats_dedicated_node": True}}, True),
        ({"frontend": {"dedicated_node": True}}, True),
        ({"benchmark": {**BASE["benchmark"], "client_dedicated_node": True}}, True),
    ],
)
def test_a_dedicated_node_becomes_the_head_node(sections, expected):
    notes, deployment, processes = imported("r.yaml", recipe(**sections))
    assert deployment.head_node == expected
    assert processes["prefill-0"]["node"] == int(expected) and "dedicated_node has no equivalent" not in notes


@pytest.mark.parametrize("is_given", [False, True])
def test_kv_routers_share_their_load_only_if_they_do_in_the_source(is_given):
    args = {"router-mode": "kv", **({"router-replica-sync": True} if is_given else {})}
    _, _, processes = imported("r.yaml", recipe(frontend={"args": args}))
    assert ("--router-replica-sync" in processes["router-3"]["argv"]) == is_given


@pytest.mark.parametrize(("size_mb", "is_noted"), [(32, False), (64, False), (128, True)])
def test_a_nats_payload_limit_is_noted_only_if_ours_is_lower(size_mb, is_noted):
    notes, _, _ = imported("r.yaml", recipe(infra={"nats_max_payload_mb": size_mb}))
    assert ("nats_max_payload_mb" in notes) == is_noted


def test_an_inferencex_entry_keeps_both_from_each_recipe_that_it_names():
    recipes = {"many": recipe(infra={"etcd_nats_dedicated_node": True}), "one": recipe(1)}
    rows = []
    for name, source in recipes.items():
        write(f"recipes/{name}.yaml", source)
        prefill = {"num-worker": 1, "tp": 4, "additional-settings": [f"CONFIG_FILE=recipes/{name}.yaml"]}
        decode = {"num-worker": source["resources"]["decode_workers"], "tp": 4}
        rows.append({"conc-list": [4], "prefill": prefill, "decode": decode})
    scenarios = {"fixed-seq-len": [{"isl": 64, "osl": 32, "search-space": rows}]}
    entry = {"image": "org/engine:1", "model": "org/model", "runner": "gb200", "framework": "dynamo-sglang"}
    done = sb.import_file(write("master.yaml", {"entry": {**entry, "scenarios": scenarios}}), out="out", root=".")
    deployments = [point.deployment for point in sb.Cluster().plan(done.recipes[0]).points]
    assert [(found.router.count, found.head_node) for found in deployments] == [(4, True), (1, False)]
