"""The exact commands of the clients: of a load, and of an evaluation."""

from __future__ import annotations

from slurm_bench.contract.placeholders import API_KEY, OUT
from slurm_bench.contract.processes import Process
from slurm_bench.errors import FieldError
from slurm_bench.plan.site import Site
from slurm_bench.spec.engines import Program
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.stack.base import KEY_FLAGS, overlay, render
from slurm_bench.stack.clients import CLIENTS, lm_eval
from slurm_bench.stack.clients.base import Target

_CLIENT_KEY = {"OPENAI_API_KEY": API_KEY}


def client_process(load: PointLoad, target: Target, site: Site) -> Process:
    stack, client = CLIENTS[load.client.kind], load.client
    launch = stack.launch(load, target)
    if not isinstance(client, Program):
        return site.finish(Process("client-0", "client", 0, [], stack.program(load, target), {}, speaks=True), {})
    image = site.image(client.image or (target.engine_image if stack.engine == target.deployment.engine.kind else None))
    if stack.engine and not image and site.runtime != "none":
        raise FieldError("load.client.image", f"is missing: {client.kind} comes with {stack.engine}. Name its image.")
    launch.env |= _CLIENT_KEY if target.protected else {}
    own_key = {flag: API_KEY for flag in KEY_FLAGS if client.args.get(flag)}
    argv = [*stack.program(load, target), *render(overlay(launch.args, {**client.args, **own_key}))]
    process = Process(
        "client-0", "client", 0, [], argv, launch.env, image=image, tool=site.tool(stack.tool(client), image)
    )
    env = {**dict.fromkeys(stack.unset(launch)), **client.env}
    return site.finish(process, env, paths=[OUT, target.tokenizer])


def accuracy_process(accuracy: Accuracy, target: Target, site: Site) -> Process:
    image = site.image(accuracy.image)
    env = dict(_CLIENT_KEY) if target.protected else {}
    process = Process("accuracy-0", "client", 0, [], lm_eval.command(accuracy, target), env, image=image)
    process.tool = site.tool(lm_eval.TOOL, image)
    process.files = lm_eval.files(accuracy)
    return site.finish(process, accuracy.env, paths=[OUT, accuracy.include_path or ""])
