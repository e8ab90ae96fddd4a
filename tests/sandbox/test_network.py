"""What a second user gets from a job's ports. The routers are real; tests/engines does the same on real engines."""

import json
from pathlib import Path

from tests.helpers.sandbox import stranger
from tests.helpers.sandbox.rig import ENDLESS, on_nodes
from tests.helpers.support import SPLIT, events, eventually

TWO_NODES = {"deployment.workers": {"count": 2, "tp": 8}}
VLLM_SPLIT = {"deployment": {"prefill": {"tp": 8}, "decode": {"tp": 8}}}


def visited(user, *changes):
    run = user.submit(*changes, ENDLESS)
    eventually(lambda: events(run, "point_started"))
    return stranger.visit(run)


def key_of_the_job():
    variables = (each for pid, _ in on_nodes() for each in Path(f"/proc/{pid}/environ").read_text().split("\0"))
    return next(each.partition("=")[2] for each in variables if each.startswith("SLURM_BENCH_API_KEY="))


def test_no_port_of_a_job_on_one_node_can_be_reached(login):
    visit = visited(login, {"deployment.engine.kind": "sglang", "deployment": {"prefill": {"dp": 2}, "decode": {}}})
    assert {visit.port_of(name) for name in ("prefill-0", "decode-0", "router-0")} < set(visit.answers)
    assert visit.reachable == set()


def test_workers_on_other_nodes_ask_for_a_key_that_is_on_no_command_line(login):
    visit = visited(login, SPLIT)
    assert visit.served == {} and visit.port_of("router-0") not in visit.reachable
    assert visit.asking_for_a_key == {visit.port_of(name) for name in ("prefill-0", "decode-0", "decode-1")}
    key = key_of_the_job()
    assert len(key) == 32 and not [command for _, command in on_nodes() if key in command]


def test_vllms_workers_are_closed_even_where_their_router_sends_no_key(login):
    visit = visited(login, VLLM_SPLIT, {"deployment.transfer": "mori"})
    assert visit.served == {} and visit.port_of("router-0") not in visit.reachable
    assert visit.asking_for_a_key == {visit.port_of("prefill-0"), visit.port_of("decode-0")}


def test_without_a_key_a_stranger_is_served_by_the_worker_that_must_leave_its_node_and_by_nothing_else(login):
    visit = visited(login, TWO_NODES, {"deployment.engine.args.api-key": False})
    assert list(visit.served) == [visit.port_of("worker-1")]
    assert {"POST /v1/completions", "POST /reset_prefix_cache"} <= set(visit.served[visit.port_of("worker-1")])


def test_serve_asks_for_the_key_that_it_prints_even_if_the_engine_takes_none(laptop, login):
    recipe = laptop.recipe({"deployment.engine.kind": "atom"})
    serving = laptop.start("slurm-bench", "serve", recipe, "--cluster=site", "--rehearse", "--json")
    printed = json.loads(serving.stdout.readline())
    (run,) = (login.home / "work dir/runs").iterdir()
    visit, (relay,) = stranger.visit(run), events(run, "serving")
    assert visit.reachable == visit.asking_for_a_key == {f"{visit.commands['worker-0']['node']}:{relay['port']}"}
    statuses = laptop.python(f"""
import requests
url, body = {printed["url"]!r} + "/v1/completions", {{"model": "org/model", "prompt": "Hello", "max_tokens": 1}}
keys = ({printed["api_key"]!r}, "another")
print([requests.post(url, json=body, headers={{"Authorization": "Bearer " + key}}).status_code for key in keys])""")
    assert statuses == [200, 401]
