"""Which workers record a profile, and with what."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.profiling import Capture
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import AnyDeployment, Member, Role
from slurm_bench.stack.profiling import PROFILERS
from slurm_bench.stack.routers import engine_of


def check(profile: Profile, load: PointLoad, roles: Sequence[Role]) -> None:
    deployment, vendor = roles[0].deployment, PROFILERS[profile.kind].vendor
    engine = engine_of(deployment)
    for name in (name for name in profile.roles if name not in deployment.roles):
        raise FieldError("profile.roles", f"names {name}, and the deployment has {' and '.join(deployment.roles)}.")
    if not engine.profilers:
        raise FieldError("profile", f"needs an engine that can be told to record, and {deployment.engine.kind} cannot.")
    if vendor not in (None, roles[0].hardware.vendor):
        raise FieldError("profile.kind", f"is {profile.kind}, which does not run on {deployment.hardware}. Use torch.")
    if profile.kind not in engine.profilers:
        problem = f"is {profile.kind}, for which {deployment.engine.kind} cannot open a window."
        raise FieldError("profile.kind", f"{problem} Use torch, which records the same kernels.")
    if load.repeats > 1:
        raise FieldError("load.repeats", "cannot stand beside a profile, which has one window. Remove it.")
    for role in roles:
        if records(profile, role):
            engine.check_profile(profile, role)


def records(profile: Profile, role: Role) -> bool:
    return not profile.roles or role.key in profile.roles


def prepared(deployment: AnyDeployment, profile: Profile, roles: Sequence[Role]) -> AnyDeployment:
    """With the flags that the user could have given too, and that the rest of the deployment must know of."""
    engine = engine_of(deployment)
    return deployment.with_(
        {f"{role.key}.args": engine.profile_access(role) for role in roles if records(profile, role)}
    )


def capture_of(member: Member, profile: Profile | None) -> Capture | None:
    if not profile or not records(profile, member.role) or member.worker != f"{member.role.name}-0":
        return None
    profiler, engine = PROFILERS[profile.kind], engine_of(member.role.deployment)
    program = next(iter(profiler.command), None)
    return Capture(
        profile.kind,
        profile.steps,
        profile.timeout,
        profiler.files,
        engine.profile_routes(profile, member.role),
        program,
    )
