"""A whole engine in one file: what a recipe says of it, its command, its readiness, its files and its signs."""

import sys
from typing import Literal

from slurm_bench.contract.diagnostics import Diagnostics, MetricNames, PrometheusSeries, Signature
from slurm_bench.contract.placeholders import OUT, host, port
from slurm_bench.contract.processes import Readiness
from slurm_bench.spec.engines import EngineBase
from slurm_bench.stack.base import Launch
from slurm_bench.stack.engines.base import EngineStack

_SERVER = """
import json, sys
settings = json.load(open(sys.argv[2]))
if settings["springs"] > 9:
    sys.exit("toy: too many springs for this box")
from slurm_bench.node.simulator import pages, server
pages.metrics = lambda *_: "toy_room_tokens 1234\\n"
server.main([json.dumps(dict(settings, engine="custom", role="worker", gpus=1, user_flags=[]))])
"""


class Toy(EngineBase):
    kind: Literal["toy"] = "toy"
    springs: int = 1


class ToyStack(EngineStack):
    model = Toy
    simulated_as = "custom"
    routes = {"metrics": "/metrics"}
    diagnostics = Diagnostics(
        signatures=[Signature("out_of_memory", "too many springs", "Use fewer springs.")],
        metric_names=[MetricNames(gauges=[PrometheusSeries("kv_capacity", "toy_room_tokens")])],
    )

    def program(self, member, model_path):
        return [sys.executable, "-c", _SERVER]

    def launch(self, member, model_path, startup_s):
        springs = member.role.deployment.engine.springs
        settings = f'{{"host": "{host(member.node)}", "port": {port(member.name, "http")}, "springs": {springs}}}'
        return Launch(args={"settings": f"{OUT}/toy.json"}, ports={"http": 1}, files={"toy.json": settings})

    def readiness(self, member):
        return Readiness(log_line="is ready on", tcp=f"{host(member.node)}:{port(member.name, 'http')}")
