"""Read on the cluster what `fit` works from, and refuse a submission whose model certainly does not fit its GPUs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from slurm_bench.cluster.connection import connect
from slurm_bench.contract.memory.facts import Checkpoint, ModelSource, ReadMemoryFacts
from slurm_bench.errors import InputError
from slurm_bench.plan.fit.report import Fit
from slurm_bench.plan.fit.roles import Models, RoleFacts, role_fits
from slurm_bench.plan.fit.sources import memory_key, model_sources
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.validation import model_config
from slurm_bench.run.submitting import secrets
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack

log = logging.getLogger("slurm_bench")
SUBMISSION_PATIENCE_S = 4
"""How long a submission waits for a slow hub or disk. A model that is not read by then is not checked."""
_PATIENCE_S = 30
_MOST_WARNINGS = 6
WAY_PAST = "If you know that it fits, add --no-fit-check, or check_fit=False in Python."


def _read_here(sources: Sequence[ModelSource], patience_s: float, may_ask_hub: bool) -> list[Checkpoint]:
    """Read models on this machine, with its own Hugging Face cache, token and proxy."""
    here = ClusterSpec()
    own = [replace(each, repository=each.repository and replace(each.repository, env={})) for each in sources]
    return connect(here).call(ReadMemoryFacts(here.workdir, own, [], {}, patience_s, may_ask_hub)).checkpoints


def _with_folder_hint(source: ModelSource, found: Checkpoint) -> Checkpoint:
    """Say how to name a folder, if a model that was taken for a repository is unread and is a folder here."""
    name = source.repository and source.repository.repository
    if found.config is not None or not name or not os.path.isdir(name):
        return found
    return replace(found, problem=f"{found.problem} If you mean the folder, write ./{name}.")


def configs_at_hand(plan: Plan) -> Callable[[Role], Mapping[str, Any] | None]:
    """Return a function that gives the config.json of a role's model, if it is on this machine. No network is used."""
    workers = {id(role): worker for job in plan.jobs for session in job.sessions for role, worker in session.workers()}
    cluster, configs = plan.site.cluster, {}

    def read(role: Role) -> Mapping[str, Any] | None:
        key = (role.deployment.model, str(engine_stack(role.deployment).model_revision(role)), *role.mounts)
        if key not in configs:
            sources = model_sources(role, workers.get(id(role)), plan.site)[:1]
            request = ReadMemoryFacts(cluster.workdir, sources, [], {}, SUBMISSION_PATIENCE_S, may_ask_hub=False)
            in_cache = None if cluster.ssh else connect(cluster).call(request).checkpoints[0].config
            configs[key] = in_cache or _read_here(sources, SUBMISSION_PATIENCE_S, may_ask_hub=False)[0].config
        return configs[key]

    return read


class Survey:
    """The models of a plan's roles and their earlier starts, as the login node finds them in one round trip."""

    def __init__(self, plan: Plan, patience_s: float = _PATIENCE_S) -> None:
        """With the usual patience, a model that the login node cannot read is then looked for from this machine."""
        site, cluster = plan.site, plan.site.cluster
        sessions = [session for job in plan.jobs for session in job.sessions if session.work]
        roles = [(role, worker, session.work) for session in sessions for role, worker in session.workers()]
        sources = [model_sources(role, worker, site) for role, worker, _ in roles]
        keys = [memory_key(role, site) for role, _, _ in roles]
        distinct = {repr(source): source for of_role in sources for source in of_role}
        variables = secrets.variables_for(plan.jobs, site)
        names = [(key.layout, key.settings) for key in keys]
        facts = connect(cluster).call(
            ReadMemoryFacts(cluster.workdir, list(distinct.values()), names, variables, patience_s)
        )
        checkpoints = dict(zip(distinct, facts.checkpoints, strict=True))
        unread = [name for name, checkpoint in checkpoints.items() if checkpoint.config is None]
        if unread and patience_s == _PATIENCE_S:
            here = _read_here([distinct[name] for name in unread], patience_s, may_ask_hub=bool(cluster.ssh))
            checkpoints |= {name: found for name, found in zip(unread, here, strict=True) if found.config}
        checkpoints = {name: _with_folder_hint(distinct[name], found) for name, found in checkpoints.items()}
        self._roles = []
        for (role, _, work), of_role, key, record in zip(roles, sources, keys, facts.records, strict=True):
            has_run = bool(record and record.key.settings == key.settings)
            self._roles.append((RoleFacts(role, [checkpoints[repr(each)] for each in of_role], record, has_run), work))
        self._configs = {id(facts.role): facts.checkpoints[0].config for facts, _ in self._roles}

    def config(self, role: Role) -> Mapping[str, Any] | None:
        """Return the config.json of a role's model, or None if it could not be read."""
        return self._configs.get(id(role))

    def fit(self) -> Fit:
        models = Models()
        return Fit.merging(row for facts, work in self._roles for row in role_fits(facts, work, models))


def is_checkable(plan: Plan) -> bool:
    """Return False for a rehearsal, which loads no model, and for a custom engine, which may do anything with one."""
    deployments = [session.deployment for job in plan.jobs for session in job.sessions]
    return not plan.site.rehearse and any(engine_stack(deployment).memory for deployment in deployments)


def checked_fit(plan: Plan, settings: Mapping[str, Any]) -> Fit:
    """Return the plan's figures. Raise `InputError` for what a model's config.json rules out, wherever it was read."""
    survey = Survey(plan)
    for warning in model_config.check(plan, survey.config, settings):
        log.warning("%s", warning)
    return survey.fit()


def check_submission(plan: Plan, settings: Mapping[str, Any]) -> None:
    """Raise `InputError` if a role certainly does not fit. Warn of one that probably does not, and of a full cache.

    `settings` has the values of `--set`, which serve only to locate errors.
    """
    if not is_checkable(plan):
        return
    survey = Survey(plan, SUBMISSION_PATIENCE_S)
    too_long = [text for text in model_config.check(plan, survey.config, settings) if text not in plan.warnings]
    fit = survey.fit()
    if refusals := list(dict.fromkeys(role.verdict for role in fit.roles if role.is_certain)):
        raise InputError("\n".join([*refusals[:_MOST_WARNINGS], f"  {WAY_PAST}"]))
    unchecked = (f"The memory of {role.model} is not checked. {role.note}" for role in fit.roles if role.is_unread)
    texts = [*too_long, *(role.verdict for role in fit.roles), *unchecked, *(role.crowding for role in fit.roles)]
    warnings = list(dict.fromkeys(filter(None, texts)))
    for warning in warnings[:_MOST_WARNINGS]:
        log.warning("%s", warning)
    if len(warnings) > _MOST_WARNINGS:
        log.warning("`slurm-bench fit` shows these and %d more.", len(warnings) - _MOST_WARNINGS)
