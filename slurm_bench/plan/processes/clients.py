"""The exact commands of the clients: of a load, and of an evaluation."""

from __future__ import annotations

from slurm_bench.contract.placeholders import API_KEY, OUT
from slurm_bench.contract.processes import Process
from slurm_bench.errors import FieldError
from slurm_bench.plan.site import Site
from slurm_bench.spec.engines import Program
from slurm_bench.spec.load import Accuracy, CustomClient, PointLoad
from slurm_bench.stack import keys
from slurm_bench.stack.base import KEY_FLAGS, Launch, render
from slurm_bench.stack.clients import CLIENTS, lm_eval
from slurm_bench.stack.clients.base import Target

_CLIENT_KEY = {"OPENAI_API_KEY": API_KEY}
"""It is laid over the recipe's and the cluster's variables, as no other value would be let in."""


def client_process(load: PointLoad, target: Target, site: Site) -> Process:
    stack, client = CLIENTS[load.client.kind], load.client
    launch = stack.launch(load, target)
    if not isinstance(client, Program):
        return site.finish(
            Process("client-0", "client", 0, [], stack.program(load, target), {}, is_builtin_client=True), {}
        )
    image = site.image(client.image or (target.engine_image if stack.engine == target.deployment.engine.kind else None))
    if stack.engine and not image and site.runtime != "none":
        raise FieldError("load.client.image", f"is missing: {client.kind} comes with {stack.engine}. Name its image.")
    is_custom = isinstance(client, CustomClient)
    asked = [flag for flag in KEY_FLAGS if client.args.get(flag)]
    launch |= Launch(args={**client.args, **dict.fromkeys(asked)})
    if is_custom and asked:
        launch |= keys.as_flags(asked)
    elif not stack.reads_key_variable and (target.protected or asked):
        launch |= keys.as_flags(["api-key"])
    argv = [*stack.program(load, target), *render(launch.args)]
    process = Process(
        "client-0", "client", 0, [], argv, launch.env, image=image, tool=site.tool(stack.tool(client), image)
    )
    env = {**dict.fromkeys(stack.unset(launch)), **client.env, **(_CLIENT_KEY if target.protected or asked else {})}
    return site.finish(process, env, paths=[OUT, target.tokenizer])


def accuracy_process(accuracy: Accuracy, target: Target, site: Site) -> Process:
    image = site.image(accuracy.image)
    process = Process("accuracy-0", "client", 0, [], lm_eval.command(accuracy, target), {}, image=image)
    process.tool = site.tool(lm_eval.TOOL, image)
    process.files = lm_eval.files(accuracy)
    env = {**accuracy.env, **(_CLIENT_KEY if target.protected else {})}
    return site.finish(process, env, paths=[OUT, accuracy.include_path or ""])
