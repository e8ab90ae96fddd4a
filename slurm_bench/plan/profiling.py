"""This module decides which workers record a profile, and checks that they can."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.profiling import Capture
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import AnyDeployment, Member, Role
from slurm_bench.stack.profiling import PROFILERS
from slurm_bench.stack.routers import engine_stack


def check(profile: Profile, load: PointLoad, roles: Sequence[Role]) -> None:
    """Raise `FieldError` if the profile cannot be recorded on this deployment under this load."""
    deployment, vendor = roles[0].deployment, PROFILERS[profile.kind].vendor
    engine = engine_stack(deployment)
    if name := next((name for name in profile.roles if name not in deployment.roles), None):
        raise FieldError("profile.roles", f"names {name}, and the deployment has {' and '.join(deployment.roles)}.")
    if not engine.profilers:
        raise FieldError("profile", f"needs an engine that can be told to record, and {deployment.engine.kind} cannot.")
    if vendor not in (None, roles[0].hardware.vendor):
        raise FieldError("profile.kind", f"is {profile.kind}, which does not run on {deployment.hardware}. Use torch.")
    if profile.kind not in engine.profilers:
        problem = f"is {profile.kind}, for which {deployment.engine.kind} cannot open a window."
        raise FieldError("profile.kind", f"{problem} Use torch, which records the same kernels.")
    if load.repeats > 1:
        raise FieldError("load.repeats", "cannot be combined with a profile, which has one window. Remove it.")
    for role in roles:
        if _is_profiled(profile, role):
            engine.validate_profile(profile, role)


def _is_profiled(profile: Profile, role: Role) -> bool:
    return not profile.roles or role.key in profile.roles


def with_key_flags(deployment: AnyDeployment, profile: Profile, roles: Sequence[Role]) -> AnyDeployment:
    """Return the deployment with the API key flags that its profiling routes need.

    The flags are added as if the recipe had given them, because the rest of the deployment must know about them.
    """
    engine = engine_stack(deployment)
    changes = {f"{role.key}.args": engine.profile_key_flags(role) for role in roles if _is_profiled(profile, role)}
    return deployment.with_(changes)


def plan_capture(member: Member, profile: Profile | None) -> Capture | None:
    """Return what this member records, or None. Only the first worker of each profiled role records."""
    if not profile or not _is_profiled(profile, member.role) or member.worker != f"{member.role.name}-0":
        return None
    profiler = PROFILERS[profile.kind]
    routes = engine_stack(member.role.deployment).profile_routes(profile, member.role)
    program = profiler.command[0] if profiler.command else None
    return Capture(profile.kind, profile.steps, profile.timeout, profiler.files, routes, program)
