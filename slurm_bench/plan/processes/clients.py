"""This module builds the client processes, which send a load or evaluate accuracy."""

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
"""This overrides the recipe's and the cluster's variables, because the servers would accept no other key."""
_STOPS_RAY = ("ROCR_VISIBLE_DEVICES",)
"""Slurm sets this for the whole job. An engine's client uses no GPU, but may import Ray, which refuses it."""


def client_process(load: PointLoad, target: Target, site: Site) -> Process:
    stack, client = CLIENTS[load.client.kind], load.client
    stack.check_front_ends(load, len(target.front_ends))
    launch = stack.launch(load, target)
    if not isinstance(client, Program):
        process = Process("client-0", "client", 0, [], stack.program(load, target), {}, is_builtin_client=True)
        return site.finish(process, {})
    image = site.image(client.image or (target.engine_image if stack.engine == target.deployment.engine.kind else None))
    if stack.engine and not image and site.runtime != "none":
        raise FieldError("load.client.image", f"is missing: {client.kind} comes with {stack.engine}. Name its image.")
    key_flags = [flag for flag in KEY_FLAGS if client.args.get(flag)]
    needs_key = target.requires_key or key_flags
    launch |= Launch(args={**client.args, **dict.fromkeys(key_flags)})
    if isinstance(client, CustomClient) and key_flags:
        launch |= keys.as_flags(key_flags)
    elif not stack.reads_key_variable and needs_key:
        launch |= keys.as_flags(["api-key"])
    argv = [*stack.program(load, target), *render(launch.args)]
    process = Process("client-0", "client", 0, [], argv, launch.env, image=image)
    process.tool = site.tool(stack.tool(client), image)
    unset = [*stack.unset_variables(launch), *(_STOPS_RAY if stack.engine else ())]
    env = {**dict.fromkeys(unset), **client.env, **(_CLIENT_KEY if needs_key else {})}
    return site.finish(process, env, paths=[OUT, target.tokenizer])


def accuracy_process(accuracy: Accuracy, target: Target, site: Site) -> Process:
    image = site.image(accuracy.image)
    process = Process("accuracy-0", "client", 0, [], lm_eval.command(accuracy, target), {}, image=image)
    process.tool = site.tool(lm_eval.TOOL, image)
    process.files = lm_eval.files(accuracy)
    env = {**accuracy.env, **(_CLIENT_KEY if target.requires_key else {})}
    return site.finish(process, env, paths=[OUT, accuracy.include_path or ""])
