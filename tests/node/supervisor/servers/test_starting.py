"""How the supervisor starts servers and clients."""

import json
import os
import signal
import sys
from dataclasses import replace

import pytest

import slurm_bench as sb
from slurm_bench.contract.processes import Process, Readiness
from slurm_bench.plan.jobs import Job
from tests.helpers.support import (
    SPLIT,
    bench,
    events,
    eventually,
    let_the_fault_last,
    processes_in,
    program,
    rehearse,
    simulate,
)

pytestmark = pytest.mark.slow

SLOW_TO_ANSWER = f"""#!{sys.executable}
import json, sys, time
from slurm_bench.node.simulator import server
handle = server.Server.handle
def slowly(self, caller, path, headers, body):
    if path == "/slow":
        time.sleep(31)
        path = "/health"
    handle(self, caller, path, headers, body)
server.Server.handle = slowly
about = dict(engine="custom", role="worker", gpus=1, host="127.0.0.1", port=sys.argv[1], user_flags=[])
server.main([json.dumps(about)])
"""


def custom(**engine):
    return {"deployment.engine": {"kind": "custom", "command": "serve {port}", **engine}}


def start_up_s(run):
    return events(run.path, "workers_ready")[0]["time"] - events(run.path, "servers_starting")[0]["time"]


@pytest.fixture
def edit_servers(monkeypatch):
    """Lets a test give the supervisor a graph that no recipe describes."""

    def install(edit):
        planned = Job.for_node

        def edited(job, attempts):
            plan = planned(job, attempts)
            sessions = [replace(session, servers=edit(session.servers)) for session in plan.task.sessions]
            return replace(plan, task=replace(plan.task, sessions=sessions))

        monkeypatch.setattr(Job, "for_node", edited)

    return install


def test_a_health_path_without_its_slash_is_waited_for_like_any_other():
    run = rehearse(custom(health="health"), simulate("startup_s=2"))
    assert run.status().state == "succeeded" and start_up_s(run) > 2


@pytest.mark.parametrize("health", ["http://localhost:8000/health", "/is ready", "/prêt"])
def test_a_health_path_that_cannot_be_asked_for_is_refused(health):
    with pytest.raises(sb.InputError, match=r"deployment\.engine\.health must be a path"):
        sb.Cluster().plan(bench(custom(health=health)))


def test_a_health_poll_that_raises_is_a_fault_and_not_readiness(edit_servers):
    edit_servers(lambda servers: [replace(servers[0], ready=Readiness(tcp="127.0.0.1:no-port"))])
    run = rehearse()
    assert "could not be asked whether it is ready" in run.status().points[0].error["message"]
    assert not events(run.path, "workers_ready")


def test_a_health_page_may_take_over_half_a_minute(tmp_path):
    command = [str(program(tmp_path / "bin", "server", SLOW_TO_ANSWER)), "{port}"]
    run = sb.Cluster.load("local").submit(bench(custom(command=command, health="/slow"), {"timeouts.startup": 55}))
    assert run.wait(120, progress=False).state == "succeeded"


def side_process(script, **fields):
    return Process("store-0", "service", 0, [], ["sh", "-c", script], {}, ready=Readiness(log_line="^open"), **fields)


def test_a_process_starts_only_once_those_that_it_needs_are_ready(edit_servers, tmp_path):
    store = side_process(f"sleep 1; ls logs >{tmp_path}/started; echo open; sleep 300")
    edit_servers(lambda servers: [*(replace(each, needs=each.needs or [store.name]) for each in servers), store])
    (row,) = rehearse(SPLIT).results()
    order = [command["name"] for command in row.provenance["commands"]]
    assert row.state == "succeeded" and order == [
        "store-0",
        "prefill-0",
        "decode-0",
        "decode-1",
        "router-0",
        "client-0",
    ]
    assert not {"prefill-0.log", "decode-0.log", "router-0.log"} & set((tmp_path / "started").read_text().split())


def test_a_start_that_times_out_names_the_process_that_held_up_the_others(edit_servers):
    edit_servers(lambda servers: [replace(servers[0], needs=["store-0"]), side_process("sleep 300")])
    error = rehearse({"timeouts.startup": 1}).status().points[0].error
    assert (error["kind"], error["process"]) == ("startup_timeout", "store-0")


@pytest.fixture
def held_up():
    """A run whose first client has died, and whose next start hangs until someone reads the log, which is a FIFO."""
    variants = {"killed": {"load.duration": 300, "load.requests": None}, "next": {}}
    run = sb.Cluster.load("local").submit(bench({"timeouts.stall": 5}, variants=variants), rehearse=True)
    job = run.path / "jobs/killed"
    try:
        eventually(lambda: events(run.path, "point_started") and "measuring" in (job / "progress.json").read_text())
        log = job / "logs/client-0.log"
        log.unlink()
        os.mkfifo(log)
        for pid, command in processes_in(run.path):
            if command.endswith(" load "):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(events(run.path, "point_started")) == 2)
        let_the_fault_last(1)
        yield run, log
    finally:
        run.cancel()


def test_the_point_after_a_client_that_died_gets_its_order_however_slowly_the_next_client_starts(held_up):
    run, log = held_up
    with log.open("rb"):
        log.unlink()
        killed, following = run.wait(60, progress=False).points
    assert (killed.error["kind"], following.state) == ("client", "succeeded")


def test_a_cancel_ends_the_servers_and_the_agent_although_a_start_hangs_on_the_disk(held_up):
    run, _ = held_up
    run.cancel()
    eventually(lambda: not processes_in(run.path), 20)


def test_the_builtin_client_is_started_as_it_was_planned():
    run = rehearse(cluster={"env": {"SITE": "here"}})
    planned = json.loads((run.path / "jobs/small/plan.json").read_text())["task"]["sessions"][0]["points"][0]["process"]
    started = run.results()[0].provenance["commands"][-1]
    assert started["env"] == planned["env"] == {"SITE": "here"}


def test_a_first_load_that_the_engine_refuses_does_not_fail_the_others():
    run = rehearse({"load.concurrency": 2, "sweep": {"load.extra_body.top_p": [2, 0.9]}})
    refused, valid = run.status().points
    assert (refused.state, valid.state) == ("failed", "succeeded")
    assert "extra_body" in refused.error["hint"] and len(events(run.path, "servers_starting")) == 1
