"""A second ordinary user, who tries from the login node every port on which the sandbox's jobs listen."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.helpers.sandbox.rig import NODES, NUMBER, SCRIPT
from tests.helpers.support import events, eventually

USER = "sbench-tcsh"
BOOTSTRAP_PORT = "--disaggregation-bootstrap-port"
SLURMS_OWN = re.compile(r'"(slurmd|slurmstepd|srun|docker-registry)"')


class Visit(NamedTuple):
    answers: dict
    """What visitor.py printed, by `node:port`."""
    commands: dict
    """The job's processes, by name."""

    @property
    def served(self):
        """The routes that did what the second user asked, by `node:port`."""
        found = {at: [route for route, status in got.items() if status and status < 300] for at, got in self._http()}
        return {at: routes for at, routes in found.items() if routes}

    @property
    def asking_for_a_key(self):
        return {at for at, got in self._http() if got["POST /v1/completions"] == 401}

    @property
    def speaking_http(self):
        return {at for at, _ in self._http()}

    @property
    def reachable(self):
        return {at for at, got in self.answers.items() if got != "closed"}

    def _http(self):
        return [(at, got) for at, got in self.answers.items() if isinstance(got, dict)]

    def port_of(self, name, setting="--port"):
        """The `node:port` that a flag or a variable gives a process. Something must have listened there."""
        command = self.commands[name]
        value = command["env"].get(setting) or command["argv"][command["argv"].index(setting) + 1]
        address = f"{command['node']}:{value.rpartition(':')[2]}"
        assert address in self.answers, (address, self.answers)
        return address


def listening():
    """Every TCP port of the nodes but Slurm's own, whichever address it is bound to. Root is asked, to spare a scan."""
    found = set()
    for node in NODES:
        rows = subprocess.check_output(["ss", f"--net=sbench{NUMBER}-{node}", "-Hltnp"], text=True).splitlines()
        found |= {f"{node}:{row.split()[3].rpartition(':')[2]}" for row in rows if not SLURMS_OWN.search(row)}
    return sorted(found)


def visit(run, model="org/model"):
    """`run` is the cluster's copy, and its servers are up."""
    newest = max(events(run, "ready"), key=lambda event: event["time"])
    commands = {command["name"]: command for command in newest["commands"]}
    command = [SCRIPT, "on", "login", USER, "/usr/bin/python3", "-", model, *listening()]
    program = Path(__file__).with_name("visitor.py").read_text()
    return Visit(json.loads(subprocess.check_output(command, input=program, text=True)), commands)


def visit_once_ready(user, waiting, model="org/model"):
    """`waiting` is the user's command that submits and waits. Returns None if it ends before servers are ready anew."""

    def starts():
        return [run for run in user.home.glob("slurm-bench/runs/*") for _ in events(run, "ready")]

    before = len(starts())
    eventually(lambda: len(starts()) > before or waiting.poll() is not None, user.patience_s)
    return visit(starts()[-1], model) if len(starts()) > before else None


def assert_dynamo_is_closed(visit):
    """Across nodes, etcd and the gates refuse the second user. Only SGLang's bootstrap server also speaks HTTP."""
    workers = [name for name, command in visit.commands.items() if "DYN_SYSTEM_PORT" in command["env"]]
    inner = {visit.port_of(name, "--http-port") for name in visit.commands if name.startswith("router-")}
    inner |= {visit.port_of(name, "DYN_SYSTEM_PORT") for name in workers}
    assert visit.served == {} and not inner & visit.reachable
    behind_gates = [name for name in workers if visit.commands[name]["node"] != visit.commands["router-0"]["node"]]
    assert len(visit.asking_for_a_key) == len(behind_gates)
    expected = {visit.port_of("etcd-0", "--listen-client-urls")}
    if BOOTSTRAP_PORT in visit.commands["prefill-0"]["argv"]:
        expected.add(visit.port_of("prefill-0", BOOTSTRAP_PORT))
    assert visit.speaking_http - visit.asking_for_a_key == expected, visit.answers
