"""These checks hold a deployment and its loads to the model's config.json, wherever that file was read from.

They refuse only what the engine is certain to reject. A setting that config.json lacks is not checked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.validation.checks import context_length
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.parsing.expand import with_origin
from slurm_bench.stack.abbreviations import with_full_flags
from slurm_bench.stack.base import Role
from slurm_bench.stack.engines.base import longest_input
from slurm_bench.stack.memory.families import with_default_heads
from slurm_bench.stack.model_limits import (
    Config,
    ContextRule,
    largest_factor,
    number,
    rope_settings,
    splits_heads,
    text_config,
)
from slurm_bench.stack.routers import engine_stack

_LARGEST_TP = 64
"""The largest tensor-parallel size that an error suggests."""


def check(plan: Plan, read_config: Callable[[Role], Config | None], settings: Mapping[str, Any]) -> list[str]:
    """Raise `InputError` if a model cannot be split as a role asks, or is too short for a load. Return the warnings.

    `read_config` returns the content of the config.json of a role's model, or None if that is not at hand.
    `settings` has the values of `--set`, which serve only to locate errors. If stored points are rerun unchanged, each
    error is one more warning.
    """
    warnings = []
    for session in (session for job in plan.jobs for session in job.sessions):
        for role in session.roles:
            try:
                if config := read_config(role):
                    warnings += _check_role(with_full_flags(role), [item.load for item in session.work], config)
            except FieldError as error:
                if not plan.site.is_unchanged_rerun:
                    raise with_origin(error, plan.benchmark, _variant(session), settings) from None
                warnings.append(str(error))
    return list(dict.fromkeys(warnings))


def _variant(session: ServerSession) -> str | None:
    """Return the variant of the session's work, if all of it has the same one."""
    variants = {item.variant for item in session.work}
    return variants.pop() if len(variants) == 1 else None


def _check_role(role: Role, loads: Sequence[PointLoad], config: Config) -> list[str]:
    engine = engine_stack(role.deployment)
    overrides = engine.model_overrides(role)
    if overrides is None:
        return []
    settings = text_config(config, overrides)
    _check_heads(role, with_default_heads(settings))
    if role.workers.ep > 1 and (problem := engine.expert_problem(role, settings)):
        raise FieldError(role.path("ep"), f"is {role.workers.ep}, and {role.deployment.model} {problem}")
    warnings = _check_stages(role, settings)
    rule = engine.context_rule(role, settings)
    if not (rule and _is_limited_by_model(role, rule, settings)):
        return warnings
    return warnings + [warning for load in loads for warning in _check_lengths(role, load, rule, settings)]


def _check_stages(role: Role, settings: Config) -> list[str]:
    """Warn of pipeline stages without layers, which vLLM and SGLang do not refuse outright."""
    layers = int(number(settings, "num_hidden_layers") or 0)
    if not 0 < layers < role.workers.pp:
        return []
    problem = f"is {role.workers.pp}, and {role.deployment.model} has only {layers} layers, so some stages get none."
    return [str(FieldError(role.path("pp"), f"{problem} Use at most {layers}."))]


def _unused_scaling(role: Role, rule: ContextRule, settings: Config) -> str:
    """Return a remark on RoPE scaling that is meant for a longer context than the engine derives, if there is any."""
    for rope in rope_settings(settings):
        factor = largest_factor([rope])
        scaled = int(factor * (number(rope, "original_max_position_embeddings") or 0))
        if scaled > rule.longest:
            return (
                f" This release of {engine_stack(role.deployment).title} does not multiply the context by the RoPE "
                f"scaling's factor, {factor:g}. To use it, also override max_position_embeddings with {scaled}."
            )
    return ""


def _check_heads(role: Role, settings: Config) -> None:
    gpus = engine_stack(role.deployment).attention_tp(role)
    heads = int(number(settings, "num_attention_heads") or 0)
    kv_heads = int(number(settings, "num_key_value_heads") or 0) or heads
    if not (gpus and heads) or splits_heads(heads, kv_heads, gpus):
        return
    what = f"{heads} attention heads" if heads % gpus else f"{kv_heads} KV heads"
    sizes = ", ".join(str(size) for size in range(1, _LARGEST_TP + 1) if splits_heads(heads, kv_heads, size))
    problem = f"is {gpus}, and the {what} of {role.deployment.model} cannot be split evenly over {gpus} GPUs."
    raise FieldError(role.path("tp"), f"{problem} Use one of {sizes}, and add GPUs with dp, pp or count.")


def _is_limited_by_model(role: Role, rule: ContextRule, settings: Config) -> bool:
    """Return whether the model sets the context length, and not the recipe's flag, which `checks.py` has checked.

    Raise `FieldError` if the flag is longer than the engine accepts.
    """
    given, flag = context_length(role), engine_stack(role.deployment).context_flag
    if not (given and flag):
        return True
    if given <= rule.longest or _may_set(role, rule.variable):
        return False
    if rule.refuses_longer:
        raise FieldError(
            role.arg_path(flag),
            f"is {given:,}, above the {rule.longest:,} tokens of {role.deployment.model}'s context, which the engine "
            f"refuses. Lower it, or set {rule.variable}=1 in the engine's env.{_unused_scaling(role, rule, settings)}",
        )
    return True


def _may_set(role: Role, variable: str | None) -> bool:
    """Return whether the recipe or the cluster file turns a variable on, or mentions it in a shell line."""
    lines = (*role.setup, *role.wrapper, *role.cluster.setup, *role.cluster.runtime_args)
    return variable is not None and (role.has_variable(variable) or any(variable in line for line in lines))


def _check_lengths(role: Role, load: PointLoad, rule: ContextRule, settings: Config) -> list[str]:
    """Raise `FieldError` if no request of the load fits the model's context, and warn if only some do."""
    if not (load.isl and load.osl):
        return []
    prompt = longest_input(load)
    if rule.shortens_output and not load.ignore_eos:
        needed = prompt + 1
    else:
        needed = engine_stack(role.deployment).context_needed(role, prompt, load.osl)
    if needed <= rule.longest:
        return []
    field = "isl" if load.isl >= load.osl else "osl"
    advice = " Shorten the load, or extend the context by overriding its RoPE scaling and max_position_embeddings."
    error = FieldError(
        ("load", field),
        f"is {getattr(load, field):,}, which makes requests of up to {needed:,} tokens, and the context of "
        f"{role.deployment.model} holds {rule.longest:,}.{_unused_scaling(role, rule, settings) or advice}",
    )
    if needed * load.range_ratio > rule.longest:
        raise error
    return [str(error)]
