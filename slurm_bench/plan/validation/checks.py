"""These checks raise `FieldError` for what cannot be planned, even in a rerun, and return warnings for the unusual."""

from __future__ import annotations

import re
from collections.abc import Sequence

from slurm_bench.contract.secret_references import reference
from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.plan.processes.placement import place
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.engines import Program
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.stack.base import Role, as_int, reject_owned_flags
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import longest_input
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.routers import ROUTERS, engine_stack
from slurm_bench.stack.runtimes.base import kills_by_name
from slurm_bench.stack.transfers import TRANSFERS

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_TASK_TOKENS = 48
"""The length of the longest task of `content: tasks`."""
_REASONING_MODELS = re.compile(r"\bR1\b|thinking|reason|qwq|gpt-oss", re.IGNORECASE)
_NIGHTLY = re.compile(r"\b(vllm/[\w-]+|lmsysorg/sglang):[\w.-]*nightly-[\w.-]*[0-9a-f]{7}$")


def check_deployment(roles: Sequence[Role], cluster: ClusterSpec) -> list[str]:
    """Raise `FieldError` for a deployment that cannot work, and return its warnings."""
    deployment = roles[0].deployment
    engine, kind = engine_stack(deployment), deployment.engine.kind
    if (vendor := roles[0].hardware.vendor) != "none":
        engines = " or ".join(name for name, other in ENGINES.items() if other.vendor in (None, vendor))
        _check_vendor(kind, engine.vendor, roles[0], ("deployment", "engine"), engines)
    reject_owned_flags(deployment.engine.args, engine.owned, ("deployment", "engine"))
    nodes = 1 + max(member.node for member in place(roles))
    warnings = []
    for role in roles:
        reject_owned_flags(role.workers.args, engine.owned, role.path())
        warnings += _check_role(role, cluster) + engine.validate(role)
        warnings += [f"{fake} makes the output wrong on purpose." for fake in engine.fakes(role)]
    if isinstance(deployment, Disaggregated) and deployment.transfer:
        transfer = TRANSFERS[deployment.transfer.kind]
        _check_transfer(deployment.transfer.kind, deployment)
        _check_vendor(transfer.title, transfer.vendor, roles[0], ("deployment", "transfer"), "nixl or mooncake")
        warnings += _check_agreement(roles[0], roles[1], engine.must_agree) + _shared_node_warnings(roles, cluster)
    if deployment.router:
        router = ROUTERS[deployment.router.kind]
        reject_owned_flags(deployment.router.args, router.owned, ("deployment", "router"))
        warnings += router.validate(deployment.router, deployment)
    _check_keys(roles)
    warnings += _nightly_warnings(roles, cluster)
    if cluster.nodes and nodes > cluster.nodes:
        problem = f"makes {nodes} nodes in all; {cluster.name} has {cluster.nodes}. Use fewer, or raise its `nodes`."
        raise FieldError(roles[-1].path("count"), problem)
    return warnings


def _nightly_warnings(roles: Sequence[Role], cluster: ClusterSpec) -> list[str]:
    """Return a warning for each image that is pulled by a tag which the makers of vLLM or SGLang delete."""
    if cluster.runtime == "none":
        return []
    router = roles[0].deployment.router
    names = filter(None, [*(role.image for role in roles), router.image if router else None])
    return [
        f"{image} is a nightly, and Docker Hub keeps only about the last 14. "
        "Name a release, or keep a copy and list it in the cluster file's `images`."
        for image in (cluster.images.get(name, name) for name in names)
        if _NIGHTLY.search(image)
    ]


def _shared_node_warnings(roles: Sequence[Role], cluster: ClusterSpec) -> list[str]:
    """Return a warning if a `setup` line keeps prefill and decode on one node from sharing their GPUs' memory."""
    if cluster.runtime not in ("docker", "podman") or not any(kills_by_name("\n".join(role.setup)) for role in roles):
        return []
    members = place(roles)
    prefill, decode = ({member.node for member in members if member.role is role} for role in roles)
    if not prefill & decode:
        return []
    return [
        "A setup line ends processes by name, so its container gets a PID namespace of its own. "
        "The KV transfer within a node then cannot use NVLink or xGMI. Remove that line."
    ]


def _check_transfer(transfer: str, deployment: Disaggregated) -> None:
    kind, kinds = deployment.engine.kind, engine_stack(deployment).transfers
    if not kinds:
        engines = " or ".join(name for name, other in ENGINES.items() if other.transfers)
        raise FieldError("deployment.engine", f"is {kind}; prefill and decode need {engines}.")
    if transfer not in kinds:
        router = deployment.router
        behind = f" behind {router.kind}" if router and transfer in ENGINES[kind].transfers else ""
        raise FieldError("deployment.transfer", f"is {transfer}, which {kind} lacks{behind}. Use {' or '.join(kinds)}.")


def _check_keys(roles: Sequence[Role]) -> None:
    """Raise `FieldError` if the recipe asks for an API key that the engine or the router cannot take."""
    deployment = roles[0].deployment
    router = deployment.router
    paths = [role.arg_path(flag) for role in roles for flag in role.key_flags]
    if router and router.args.get("api-key"):
        paths.append(("deployment", "router", "args", "api-key"))
    keyless_router = router.kind if router and not ROUTERS[router.kind].takes_key else None
    if paths and (keyless_router or not engine_stack(deployment).takes_key):
        program = keyless_router or deployment.engine.kind
        raise FieldError(paths[0], f"cannot work, as {program} takes no API key. Remove it.")


def _check_role(role: Role, cluster: ClusterSpec) -> list[str]:
    workers = role.workers
    width = workers.tp * workers.dp
    if width % workers.ep != 0:
        problem = f"is {workers.ep}, which does not divide the worker's {width} GPUs (tp × dp)."
        raise FieldError(role.path("ep"), problem)
    for name, value in role.env.items():
        at = role.env_path(name)
        if name in _GPU_VARIABLES and value is not None:
            raise FieldError(at, "is set by the planner, which gives each worker its GPUs. Use tp, dp and count.")
        if name in cluster.secrets and value != reference(name):
            raise FieldError(at, "is one of the cluster's secrets, which come from your environment. Remove it.")
    if not workers.moe:
        return []
    backend = MOE_BACKENDS[workers.moe.kind]
    _check_vendor(backend.title, backend.vendor, role, role.path("moe"), "deepep or megamoe")
    engine = engine_stack(role.deployment)
    if not engine.moe_flags:
        engines = " or ".join(kind for kind, other in ENGINES.items() if other.moe_flags)
        raise FieldError(role.path("moe"), f"needs the engine {engines}. Put another engine's flags in args.")
    warnings = backend.validate(workers.moe, role)
    planned = engine.moe_launch(workers.moe, role).args
    for flag in engine.moe_flags:
        # A value such as `deepep_low_latency` is a backend and a mode. The recipe may change only the mode.
        planned_backend = (planned.get(flag) or "").partition("_")[0]
        if role.args.get(flag) and not str(role.args[flag]).startswith(planned_backend):
            raise FieldError(role.arg_path(flag), f"contradicts moe: {workers.moe.kind}. Remove one of them.")
    return warnings


def _check_vendor(title: str, vendor: str | None, role: Role, at: FieldPath, alternative: str) -> None:
    if vendor not in (None, role.hardware.vendor):
        hardware = f"{role.deployment.hardware} ({role.hardware.vendor.upper()})"
        problem = f"is {title}, which runs on {str(vendor).upper()} GPUs and not on {hardware}. Use {alternative}."
        raise FieldError(at, problem)


def _check_agreement(prefill: Role, decode: Role, flags: Sequence[str]) -> list[str]:
    """Raise `FieldError` if prefill and decode set one of `flags` differently. Warn if only one of them sets it."""
    warnings = []
    for flag in flags:
        first, second = (role.args.get(flag) or None for role in (prefill, decode))
        if str(first) == str(second):
            continue
        if first and second:
            problem = f"is {second} for decode and {first} for prefill. They must agree, or no KV transfer works."
            raise FieldError((decode if flag in decode.workers.args else prefill).arg_path(flag), problem)
        warnings.append(f"{flag} is set for only one of prefill and decode. They must agree: set it on the engine.")
    return warnings


def context_length(role: Role) -> int | None:
    """Return the context length that the recipe gives the role, or None if it gives none."""
    flag = engine_stack(role.deployment).context_flag
    return as_int(role.args.get(flag)) if flag else None


def check_load(load: PointLoad, accuracy: Accuracy | None, roles: Sequence[Role]) -> list[str]:
    """Raise `FieldError` for a load that cannot be sent to this deployment, and return its warnings."""
    client, engine = CLIENTS[load.client.kind], engine_stack(roles[0].deployment)
    client.validate(load)
    if isinstance(load.client, Program):
        reject_owned_flags(load.client.args, client.owned, ("load", "client"))
    if accuracy and accuracy.override:
        reject_owned_flags(accuracy.override.args, engine.owned, ("accuracy", "override"))
    if load.isl and load.shared_prefix >= max(1, load.isl * load.range_ratio):
        raise FieldError("load.shared_prefix", f"must be less than the shortest input; isl is {load.isl}.")
    if engine.context_flag and load.isl and load.osl:
        longest = longest_input(load)
        for role in roles:
            needed = engine.context_needed(role, longest, load.osl)
            if (context := context_length(role)) and context < needed:
                what = "ISL + OSL" if needed == longest + load.osl else "ISL + 1"
                typed = str(role.args[engine.context_flag])
                given = typed if typed == str(context) else f"{typed}, which the engine reads as {context}"
                problem = f"is {given}, a context length below {what} = {needed}. Raise it, or shorten the load."
                raise FieldError(role.arg_path(engine.context_flag), problem)
    warnings = caveats(load, roles)
    if accuracy and accuracy.task == "gsm8k" and accuracy.min and _is_reasoning_model(roles[0]):
        warnings.append(
            "lm-eval's gsm8k cuts off a model that thinks aloud, and scores the first number that it marks. "
            "Use the task gsm8k_reasoning, with more max_tokens."
        )
    return warnings


def _is_reasoning_model(role: Role) -> bool:
    return bool(role.args.get("reasoning-parser") or _REASONING_MODELS.search(role.deployment.model))


def caveats(load: PointLoad, roles: Sequence[Role]) -> list[str]:
    """Return the warnings that a reader of the metrics also needs. They appear in the plan and in the result."""
    engine = engine_stack(roles[0].deployment)
    client = CLIENTS[load.client.kind]
    route = client.route(load, roles[0].deployment)
    notes = [warning for role in roles for warning in engine.load_warnings(role, load, route)]
    if router := roles[0].deployment.router:
        notes += ROUTERS[router.kind].load_warnings(roles[0].deployment, load)
    is_random = client.has_synthetic_prompts(load) and load.content == "random"
    if is_random and any(engine.draft_tokens(role.args) for role in roles):
        notes.append(
            "Speculative decoding is measured on random prompts, where the acceptance of drafts says little about "
            "real traffic. With the built-in client, give it your own load.prompts, or `content: tasks`."
        )
    if load.content == "tasks" and (load.isl or 0) * load.range_ratio - load.shared_prefix < _TASK_TOKENS:
        notes.append(f"A task takes up to {_TASK_TOKENS} tokens, and is cut short in these prompts. Raise load.isl.")
    if not client.varies_prompts(load):
        for cache in unflushed_caches(roles):
            notes.append(f"{cache} cannot be emptied between points, so prompts that come again may be found in it.")
    return list(dict.fromkeys(notes))


def unflushed_caches(roles: Sequence[Role]) -> list[str]:
    """Return the names of the caches that cannot be flushed between points, in the roles that prefill."""
    engine = engine_stack(roles[0].deployment)
    return [cache for role in roles if role.name != "decode" and (cache := engine.unflushed_cache(role))]
