"""These checks raise `FieldError` for settings that an engine, router or client would reject after the queue."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.plan.processes import template_variables
from slurm_bench.plan.processes.placement import place
from slurm_bench.plan.processes.servers import ServerPlanner
from slurm_bench.plan.sbatch_options import fixed_gpus
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation import flag_names
from slurm_bench.plan.validation.checks import context_length
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.engines import Program
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.stack.base import Role, reject_camel_case
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.image_vendors import image_engine, image_vendor
from slurm_bench.stack.routers import ROUTERS, engine_stack

_FIXED_CACHE = re.compile(r"kv.cache.mem|blocks.override|max.tokens")
"""The settings that fix the KV cache's size, beside which some engines ignore a memory share of 0."""


def check_deployment(roles: Sequence[Role], cluster: ClusterSpec) -> list[str]:
    deployment = roles[0].deployment
    warnings = []
    for role in roles:
        warnings += _check_role(role) + _check_image_vendor(role) + _check_image_engine(role)
        variable = engine_stack(deployment).key_variable
        if variable and (role.env.get(variable) or cluster.env.get(variable) or variable in cluster.secrets):
            source = "sets" if role.env.get(variable) else f"gets from {cluster.name}"
            problem = f"{source} {variable}, a key that the client would not know. Remove it, and give `api-key`."
            raise FieldError(role.env_path(variable)[:-1], problem)
    _check_against_site(roles, cluster)
    if any(map(template_variables.may_use_variables, roles)):
        template_variables.check(roles, ServerPlanner(roles, Site(cluster, rehearse=False), 0).variables)
    if deployment.router:
        reject_camel_case(deployment.router.args, ("deployment", "router"))
        for role in roles:
            ROUTERS[deployment.router.kind].predict_rejection(role)
    faults = [fault for fault in engine_stack(deployment).known_faults if not fault.routes]
    return warnings + [warning for fault in faults for role in roles for warning in fault.check(role)]


def _image_path(role: Role) -> FieldPath:
    return role.path("image") if role.workers.image else ("deployment", "engine", "image")


def _check_image_vendor(role: Role) -> list[str]:
    """Refuse an image whose name shows the other vendor's GPUs. Only warn if the cluster file runs no images."""
    cluster, vendor = role.cluster, role.hardware.vendor
    image = cluster.images.get(role.image or "", role.image or "")
    built_for = image_vendor(image)
    if built_for in (None, vendor) or vendor == "none":
        return []
    error = FieldError(
        _image_path(role),
        f"is {image}, an image for {str(built_for).upper()} GPUs, and the hardware is {role.deployment.hardware} "
        f"({vendor.upper()}). Use the engine's {'ROCm' if vendor == 'amd' else 'CUDA'} image.",
    )
    if cluster.runtime == "none" and cluster.to_dict():  # Without any cluster, `plan` judges the recipe as it is.
        return [str(error)]
    raise error


def _check_image_engine(role: Role) -> list[str]:
    """Warn of another engine's image. That is no error, because such an image may hold both engines."""
    image, kind = role.cluster.images.get(role.image or "", role.image or ""), role.deployment.engine.kind
    built_for = image_engine(image)
    if not built_for or kind in (built_for, "custom") or role.setup:
        return []
    title = ENGINES[kind].title
    problem = f"is {image}, an image of {ENGINES[built_for].title}, and the engine is {title}."
    return [
        str(FieldError(_image_path(role), f"{problem} Unless it also holds {title}, change the image or the kind."))
    ]


def _check_against_site(roles: Sequence[Role], cluster: ClusterSpec) -> None:
    """Refuse an image that the site's runtime cannot run, and more GPUs on a node than its sbatch options ask for."""
    for role in roles:
        image = cluster.images.get(role.image or "", role.image or "")
        if cluster.runtime in ("docker", "podman") and image.endswith((".sqsh", ".sif")):
            problem = f"is the file {image}, which {cluster.runtime} cannot run. Name an image in a registry."
            raise FieldError(_image_path(role), problem)
    if (fixed := fixed_gpus(cluster.options)) and not cluster.is_local and roles[0].hardware.vendor != "none":
        option, given = fixed
        needed = 1 + max(gpu for member in place(roles) for gpu in (-1, *member.gpus))
        if needed > given:
            problem = f"needs {needed} GPUs on a node, and options.{option} of {cluster.name} asks for {given}."
            raise FieldError("deployment", f"{problem} Remove that option, and the planner asks for the GPUs.")


def _check_memory_shares(role: Role) -> None:
    for flag, value in engine_stack(role.deployment).memory_shares(role).items():
        share = re.fullmatch(r"(-?\d+\.?\d*)(%?)", str(value))
        is_empty = share and float(share[1]) <= 0 and not _FIXED_CACHE.search(str(role.args))
        if share and (share[2] or float(share[1]) > 1 or is_empty):
            fraction = float(share[1]) / 100
            advice = f"For {share[1]}%, write {fraction:g}." if 0.05 <= fraction <= 1 else "Write one such as 0.9."
            problem = f"gives {value} as the share of the GPUs' memory, which must be between 0 and 1. {advice}"
            raise FieldError(role.arg_path(flag), problem)


def _check_role(role: Role) -> list[str]:
    if engine_stack(role.deployment).has_kebab_case_flags:
        for flag, value in role.args.items():
            reject_camel_case({flag: value}, role.arg_path(flag)[:-2])
    engine_stack(role.deployment).predict_rejection(role)
    warnings = flag_names.check(role)
    _check_memory_shares(role)
    return warnings


def check_load(load: PointLoad, accuracy: Accuracy | None, roles: Sequence[Role]) -> list[str]:
    engine = engine_stack(roles[0].deployment)
    CLIENTS[load.client.kind].predict_rejection(load)
    if isinstance(load.client, Program) and load.client.kind != "custom":
        reject_camel_case(load.client.args, ("load", "client"))
    for role in roles:
        engine.predict_load_rejection(role, load)
        if accuracy:
            _check_accuracy(accuracy, role)
    route = CLIENTS[load.client.kind].route(load, roles[0].deployment)
    faults = [fault for fault in engine.known_faults if route in fault.routes]
    return [warning for fault in faults for role in roles for warning in fault.check(role)]


def _check_accuracy(accuracy: Accuracy, role: Role) -> None:
    reject_camel_case(accuracy.args, ("accuracy",))
    if accuracy.override:
        role = replace(role, deployment=role.deployment.with_({f"{role.key}.args": dict(accuracy.override.args)}))
        try:
            _check_role(role)
        except FieldError as error:
            raise FieldError(("accuracy", "override", *error.path[-2:]), error.problem) from None
    flag = engine_stack(role.deployment).context_flag
    context = context_length(role)
    if context and accuracy.max_tokens >= context:
        raise FieldError(
            "accuracy.max_tokens",
            f"is {accuracy.max_tokens}, which leaves no room for a question in a {flag} of {context}. "
            f"Lower it, or raise {flag} in accuracy.override.",
        )
