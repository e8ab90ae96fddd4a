"""These checks raise `FieldError` for settings that would change nothing, and for loads that cannot be measured."""

from collections.abc import Mapping, Sequence

from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.base import Spec, canonical
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import ROUTERS, engine_stack

_ONE_RESPONSE = "Every request must have one answer for its tokens to be timed. Remove it, and raise the concurrency."
_FROM_THE_LOAD = "The load writes that field of each request. Remove it."
_BODY_FIELDS: dict[str, tuple[Sequence[object], str]] = {
    **dict.fromkeys(("n", "best_of"), ([1], _ONE_RESPONSE)),
    **dict.fromkeys(("use_beam_search", "echo"), ([False], "The answer's tokens could not be timed. Remove it.")),
    "stream": ([True], "Only a streamed answer has a TTFT. Remove it."),
    **dict.fromkeys(("prompt", "messages", "input_ids"), ([], _FROM_THE_LOAD)),
}
"""The fields of `extra_body` that would spoil a measurement, each with its harmless values and with advice."""
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_new_tokens")


def _check_fields(part: Spec, at: FieldPath, program: str, ignored: Mapping[str, str]) -> None:
    for name in canonical(part):
        if name in ignored:
            raise FieldError((*at, name), f"has no effect on {program}. {ignored[name]}")


def check_deployment(roles: Sequence[Role]) -> None:
    deployment, engine = roles[0].deployment, engine_stack(roles[0].deployment)
    for role in roles:
        if moe := role.workers.moe:
            _check_fields(moe, role.path("moe"), deployment.engine.kind, engine.ignored_fields(moe))
        if isinstance(deployment, Disaggregated) and (transfer := deployment.transfer):
            _check_fields(transfer, ("deployment", "transfer"), deployment.engine.kind, engine.ignored_fields(transfer))
        if router := deployment.router:
            _check_fields(router, ("deployment", "router"), router.kind, ROUTERS[router.kind].ignored_fields)


def check_profile(profile: Profile, roles: Sequence[Role]) -> None:
    deployment = roles[0].deployment
    if profile.first_step and not engine_stack(deployment).profile_routes(profile, roles[0]).first_step:
        problem = f"has no effect on {deployment.engine.kind}, which records once the load is steady. Remove it."
        raise FieldError("profile.first_step", problem)


def check_load(load: PointLoad) -> None:
    given = canonical(load)
    for name in ("arrival", "burstiness"):
        if name in given and not load.rate:
            raise FieldError(("load", name), "has no effect without a rate. Add load.rate, or remove it.")
    if "burstiness" in given and load.arrival == "constant":
        raise FieldError("load.burstiness", "has no effect on constant arrivals. Remove it, or remove load.arrival.")
    if "range_ratio" in given and load.prompts:
        raise FieldError("load.range_ratio", "has no effect on prompts, which have their own lengths. Remove it.")
    if load.goodput and not canonical(load.goodput):
        raise FieldError("load.goodput", "names no limit. Give ttft_ms, tpot_ms or e2e_ms, or remove it.")
    if load.precision and load.requests and load.requests < 2 * load.concurrency and not load.rate:
        problem = f"cannot be known from {load.requests} requests, which are under two for each stream."
        raise FieldError("load.precision", f"{problem} Raise load.requests, or remove one of them.")
    _check_length(load)
    _check_body(load)


def _check_length(load: PointLoad) -> None:
    is_closed = not (load.rate or load.trace)
    if is_closed and load.window == "whole" and load.requests and load.requests < load.concurrency * load.turns:
        raise FieldError(
            "load.requests",
            f"is {load.requests}, so a concurrency of {load.concurrency} is never reached. "
            f"Remove it, or write ${{{{ {max(10, load.turns)} * concurrency }}}}.",
        )
    if load.rate and load.duration and load.rate * load.duration < 2:
        problem = f"is {load.duration:g} s, which at {load.rate:g} requests/s holds under two requests. Raise it."
        raise FieldError("load.duration", problem)


def _check_body(load: PointLoad) -> None:
    for name, value in load.extra_body.items():
        if name in _BODY_FIELDS and value is not None and value not in _BODY_FIELDS[name][0]:
            raise FieldError(("load", "extra_body", name), f"cannot be {value!r:.40}. {_BODY_FIELDS[name][1]}")
        has_one_length = load.range_ratio == 1 and value == load.osl
        if name in _LENGTH_FIELDS and value is not None and not has_one_length:
            raise FieldError(("load", "extra_body", name), "would replace each answer's length. Use load.osl instead.")
