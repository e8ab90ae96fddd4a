"""This module gives each role of a plan its figures and its verdict, from the estimate and from what engines logged."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.contract.memory.facts import Checkpoint
from slurm_bench.contract.memory.logged import MemoryRecord
from slurm_bench.plan.fit import layouts, remedies
from slurm_bench.plan.fit.estimate import Estimate, certain_problem, engine_memory, estimate, stage_weights
from slurm_bench.plan.fit.report import WITHOUT_DRAFT, RoleFit
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import Role
from slurm_bench.stack.engines.base import longest_input
from slurm_bench.stack.memory.engine import GIB, Cache, EngineMemory
from slurm_bench.stack.memory.families import NotUnderstood
from slurm_bench.stack.memory.model import Draft, Model, read_draft, read_model
from slurm_bench.stack.routers import engine_stack

_TRUSTED_SHARE = 0.97
"""If the engine has logged less than this share of the counted weights, the count is no ground for a refusal."""


class Models:
    """Reads each checkpoint once, however many deployments of a sweep use it."""

    def __init__(self) -> None:
        self._read: dict[tuple[int, str], Model] = {}

    def get(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Model:
        key = (id(checkpoint), repr(overrides))
        if key not in self._read:
            self._read[key] = read_model(checkpoint, overrides)
        return self._read[key]


@dataclass(frozen=True)
class RoleFacts:
    """A role, with what was read for it on the cluster."""

    role: Role
    checkpoints: Sequence[Checkpoint]
    """The model's checkpoint, and then those of its draft models."""
    record: MemoryRecord | None
    has_run: bool
    """True if `record` is of this role with these very settings."""


def _context_needed(role: Role, loads: Sequence[PointLoad]) -> int:
    """Return the shortest context that admits all these loads, or 0 if one of them does not fix its lengths."""
    engine = engine_stack(role.deployment)
    needed = [engine.context_needed(role, longest_input(load), load.osl) for load in loads if load.isl and load.osl]
    return max(needed, default=0) if len(needed) == len(loads) else 0


def _request_length(role: Role, load: PointLoad) -> int | None:
    """Return the tokens that one request has in the role's KV cache at its end, if the load fixes the lengths."""
    if not load.isl or not load.osl:
        return None
    return longest_input(load) + (0 if role.name == "prefill" else load.osl)


def _size_remark(facts: RoleFacts) -> str:
    """Return a sentence, for a model without figures, if its files alone are larger than a worker's GPUs."""
    role, size = facts.role, (facts.checkpoints[0].size or 0) / GIB
    memory = role.workers.gpus * (role.hardware.memory_gb or math.inf)
    return f" Its checkpoint has {size:,.0f} GiB, and a worker's GPUs have {memory:,.0f} GiB." if size > memory else ""


class _Sizing:
    """What is known of one role's memory. Each step that is not understood leaves the later figures out."""

    def __init__(self, facts: RoleFacts, models: Models) -> None:
        self._facts = facts
        self._models = models
        self._memory: EngineMemory | None = None
        self._correction = 0.0
        self._model: Model | None = None
        self._drafts: list[Draft] = []
        self._estimate: Estimate | None = None
        self._weights: float | None = None
        self._has_prefix_cache = False
        self._refusal = ""
        self._source = "estimate"
        try:
            self._note = self._compute()
        except NotUnderstood as reason:
            self._note = f"{reason}{_size_remark(facts) if self._weights is None else ''}"
        except (ArithmeticError, TypeError, ValueError) as error:  # An estimate must never stop a submission.
            self._note = f"Its config.json or the flags have a value that makes no sense ({error})."
        self._cache: Cache | None = self._estimate.cache if self._estimate else None
        if facts.record and facts.has_run:
            self._take_logged(facts.record)

    def _compute(self) -> str:
        """Fill in the figures, and return any remark on them."""
        checkpoint, *drafts = self._facts.checkpoints
        self._memory = memory = engine_memory(self._facts.role)
        if checkpoint.config is None:
            return checkpoint.problem
        self._model = model = self._models.get(checkpoint, memory.overrides)
        self._refusal = certain_problem(memory, model)
        if unread := next((draft for draft in drafts if draft.config is None), None):
            self._weights = max(stage_weights(memory, model))
            return f"{unread.problem} {WITHOUT_DRAFT}"
        self._drafts = [read_draft(draft) for draft in drafts]
        if not drafts:
            self._weights = max(stage_weights(memory, model))
        self._estimate = self._corrected(memory, model)
        self._weights, self._has_prefix_cache = self._estimate.weights, memory.has_prefix_cache
        return model.note

    def _corrected(self, memory: EngineMemory, model: Model) -> Estimate:
        """Return the estimate, moved by the error that it had for an earlier start with other flags."""
        plain = estimate(memory, model, self._drafts)
        if not (record := self._facts.record):
            return plain
        if (record.logged.weights_gib or math.inf) * GIB < _TRUSTED_SHARE * plain.weights:
            self._refusal = ""
        with contextlib.suppress(NotUnderstood):
            earlier_memory = engine_memory(remedies.with_args(memory.role, record.key.args))
            earlier, logged = estimate(earlier_memory, model, self._drafts), record.logged
            is_fixed = memory.has_fixed_cache or earlier_memory.has_fixed_cache
            if is_fixed or earlier_memory.overrides != memory.overrides or not logged.kv_tokens:
                return plain
            if not logged.pool_gib and not earlier.cache.tokens:
                return plain
            pool = (logged.pool_gib or 0) * GIB or earlier.pool * logged.kv_tokens / earlier.cache.tokens
            self._source, self._correction = "corrected", pool - earlier.pool
            corrected = estimate(memory, model, self._drafts, self._correction)
            has_same_weights = logged.weights_gib and math.isclose(earlier.weights, plain.weights)
            return replace(corrected, weights=(logged.weights_gib or 0) * GIB) if has_same_weights else corrected
        return plain

    def _take_logged(self, record: MemoryRecord) -> None:
        """Replace the figures by those of a start with the same settings, which is proof that they fit."""
        logged, estimated = record.logged, self._cache
        self._refusal = ""
        if logged.weights_gib and self._facts.role.hardware.vendor != "none":  # A host's free memory moves by itself.
            self._weights = logged.weights_gib * GIB
        if not (tokens := logged.kv_tokens):
            return
        self._source, self._note = "log", ""
        if estimated and estimated.tokens:
            self._cache = Cache(tokens, lambda length: estimated.requests(length) * tokens / estimated.tokens)
        else:
            self._cache = Cache(tokens, lambda length: tokens / length)
        self._estimate = Estimate(self._weights or 0, math.inf, self._cache, 0)

    def _most_requests(self, length: int | None, load: PointLoad) -> int | None:
        if not self._cache or not length:
            return None
        requests = self._cache.requests(length)
        shared = load.shared_prefix if self._has_prefix_cache and load.shared_prefix < length else 0
        return max(int((requests * length - shared) / (length - shared) + 1e-9), 0)

    def _budget(self) -> tuple[float | None, float | None]:
        """Return the share that the estimate assumes, and the GiB that this gives to the weights and the KV cache."""
        memory, model = self._memory, self._model
        if not (memory and model and self._estimate) or self._source == "log" or not (share := memory.share(model)):
            return None, None
        return round(share, 3), round((memory.pool(model, 0, 0) + self._correction) / GIB, 3)

    def _fitting_flags(self, model: Model, length: int, context: int) -> remedies.Flags:
        def fits(changed: EngineMemory) -> bool:
            return not estimate(changed, model, self._drafts, self._correction).problem(max(length, context))

        return remedies.fitting_flags(self._memory, model, context, fits) if self._memory and self._estimate else {}

    def row(self, item: WorkItem, context: int) -> RoleFit:
        """Return the role's figures under the load of a point or a search. All its loads together need `context`."""
        role, length = self._facts.role, _request_length(self._facts.role, item.load)
        requests = self._most_requests(length, item.load)
        problem = self._estimate.problem(length or 0) if self._estimate else ""
        problem = self._refusal or problem
        suggestions: list[layouts.Layout] = []
        flags: remedies.Flags = {}
        if problem and self._model:
            with contextlib.suppress(NotUnderstood):
                suggestions = layouts.smallest_layouts(role, self._model, self._drafts, length or 0)
                flags = self._fitting_flags(self._model, length or 0, context)
        share, budget = self._budget()
        return RoleFit(
            label=item.label,
            role=role.name,
            weights_gib_per_gpu=None if self._weights is None else round(self._weights / GIB, 3),
            kv_tokens=self._cache.tokens if self._cache else None,
            max_requests=requests,
            fits=not problem if problem or self._estimate else None,
            request_tokens=length,
            max_concurrency=None if requests is None else requests * role.workers.dp * role.workers.count,
            source=self._source if self._weights or self._cache else None,
            problem=problem,
            is_certain=bool(self._refusal),
            smallest_layouts=suggestions,
            note=self._note,
            model=role.deployment.model,
            fitting_flags=flags,
            memory_share=share,
            budget_gib_per_gpu=budget,
            max_running=self._memory.most_running if self._memory else None,
        )


def role_fits(facts: RoleFacts, work: Sequence[WorkItem], models: Models) -> Iterator[RoleFit]:
    """Yield the role's figures for each length of request that these points and searches send."""
    sizing = _Sizing(facts, models)
    context = _context_needed(facts.role, [item.load for item in work])
    by_load: dict[object, list[WorkItem]] = {}
    for item in work:
        by_load.setdefault((item.label, _request_length(facts.role, item.load), item.load.shared_prefix), []).append(
            item
        )
    for items in by_load.values():
        row = sizing.row(items[0], context)
        if row.max_concurrency and row.fits and facts.role.name != "prefill":  # Prefill holds a request only briefly.
            beyond = [item for item in items if item.concurrency > row.max_concurrency and not item.load.rate]
            points = {item.concurrency for item in beyond if not isinstance(item, PlannedSearch)}
            row = replace(row, concurrencies_beyond=sorted(points))
        yield row
