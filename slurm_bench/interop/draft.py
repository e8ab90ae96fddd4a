"""Collect the variants of an imported recipe, check that they can be planned, and write what they share only once."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.contract import secret_references
from slurm_bench.errors import FieldError, InputError
from slurm_bench.plan.resolve import resolve
from slurm_bench.plan.site import Site
from slurm_bench.run.submitting import api_key
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.expand import expand
from slurm_bench.spec.secrets import SecretCollector, redact_secrets

ROLES = ("workers", "prefill", "decode")
_FREE_FORM_FIELDS = ("args", "env", "files")
"""The mappings whose keys the user chooses."""
_IDENTIFIED_BY = {"router": "kind", "client": "kind", "accuracy": "task", "store": "command", "lmcache": "command"}
"""The key field of each of these sections. Variants share a section only if they agree on its key field."""
_MAX_PLAN_ATTEMPTS = 8
"""How often a variant is planned, with one more refused flag dropped each time, before it is skipped."""


class Unsupported(Exception):
    """Raised for an entry that slurm-bench cannot run. The message gives the reason."""


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass
class Draft:
    """A recipe that is being imported, with notes for the user on whatever was dropped or changed."""

    name: str
    replace_dynamo: bool = False
    """Whether to use the engine's usual router instead of Dynamo."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each variant is complete, with a full deployment and load. `to_recipe` factors out what they share."""
    notes: dict[str, None] = field(default_factory=dict)
    """The notes, as an ordered set."""
    skipped: list[Skipped] = field(default_factory=list)
    secrets: SecretCollector = field(default_factory=SecretCollector)
    _variant_by_point: dict[str, str] = field(default_factory=dict)
    """The name of the first variant that has each point, keyed by the point's digest."""

    def note(self, text: str) -> None:
        self.notes[" ".join(redact_secrets(text).split())] = None

    def note_unread(self, prefix: str, data: Mapping[str, Any], read: Collection[str] = ()) -> None:
        """Note each key of `data` that is not among those `read`, so that nothing is dropped silently."""
        for key in data:
            if key not in read:
                value = json.dumps(redact_secrets(data[key], str(key)), ensure_ascii=False)
                shown = value if len(value) <= 400 else f"{value[:400]}..."
                self.note(f"{prefix}{key} has no equivalent, and is not carried over: {shown}")

    @contextlib.contextmanager
    def skip_on_error(self, name: str) -> Iterator[None]:
        """Record the entry `name` as skipped if reading it fails, so that the other entries are still imported."""
        try:
            yield
        except (Unsupported, InputError) as reason:
            self.skipped.append(Skipped(name, redact_secrets(str(reason))))
        except KeyError as missing:
            self.skipped.append(Skipped(name, f"it has no {missing}"))
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            self.skipped.append(Skipped(name, f"a value is not of the expected type: {error}"))

    def without_secrets(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return a variant or a cluster with its secrets replaced by references, and note each secret."""
        keys: set[str] = set()
        keyless = api_key.without_keys(data, keys)
        self.secrets.learn(keyless)
        cleaned: dict[str, Any] = self.secrets.extract(keyless)
        if keys:
            self.note("The value of --api-key is left out. A random key is used.")
        for name in secret_references.names_in(str(cleaned)):
            self.note(f"The secret {name} is left out. Export {name} before you submit.")
        return cleaned

    def add(self, name: str, variant: dict[str, Any]) -> None:
        """Check a variant and add it, with a number after its name if the name is taken.

        Variants of one name that differ only in concurrency are joined, unless they have a `moe` backend: MoRI's
        buffers are sized from the concurrencies. Raises `Unsupported` if the variant cannot be planned.
        """
        variant = without_empty_fields(self.without_secrets(variant))
        digests = self._plan_dropping_refused_flags(variant)
        if twin := next(filter(None, map(self._variant_by_point.get, digests)), None):
            cause = "as what sets them apart is not carried over"
            self.note(f"{name} repeats points of {twin}, {cause}. They are measured once.")
        self._variant_by_point |= dict.fromkeys(digests - self._variant_by_point.keys(), name)
        _move_shared_to_engine(variant["deployment"])
        variant = without_empty_fields(variant)
        unique, number = name, 1
        while other := self.variants.get(unique):
            if _without_concurrency(other) == _without_concurrency(variant) and "'moe'" not in str(variant):
                other["load"]["concurrency"] = sorted({*other["load"]["concurrency"], *variant["load"]["concurrency"]})
                return
            number += 1
            unique = f"{name}-{number}"
        self.variants[unique] = variant

    def _plan_dropping_refused_flags(self, variant: dict[str, Any]) -> set[str]:
        """Return the digests of a variant's points. A role's flag or variable that is refused is removed in place."""
        for _ in range(_MAX_PLAN_ATTEMPTS):
            try:
                bench = Benchmark.parse({"name": self.name, **variant})
                points = resolve(expand(bench, {}), bench, Site(_cluster_for(bench), rehearse=False), (), {})[0]
                return {point.digest for point in points}
            except InputError as error:
                cause = error.__context__ if isinstance(error.__context__, FieldError) else error
                path = cause.path if isinstance(cause, FieldError) else ()
                if len(path) != 4 or path[1] not in ROLES or path[2] not in ("args", "env"):
                    raise Unsupported(str(error)) from None
                value = variant["deployment"][path[1]][path[2]].pop(path[3])
                self.note(f"{path[3]} ({value}) is dropped: {error}")
        raise Unsupported("too many of its flags are refused")

    def to_recipe(self) -> dict[str, Any]:
        """Return the recipe as plain data, with the shared settings at the top and only differences in `variants`."""
        variants = list(self.variants.values())
        base = without_empty_fields(_shared_settings(variants))
        first, deployment = variants[0]["deployment"], base.setdefault("deployment", {})
        deployment.setdefault("model", first["model"])
        deployment["engine"] = {"kind": first["engine"]["kind"], **deployment.get("engine", {})}
        base.setdefault("load", {})
        recipe = {"name": self.name, **base}
        if len(variants) > 1:
            recipe["variants"] = {name: _differences(variant, base) for name, variant in self.variants.items()}
        return recipe


def _without_concurrency(variant: dict[str, Any]) -> dict[str, Any]:
    return {**variant, "load": {**variant["load"], "concurrency": None}}


def without_empty_fields(data: Any, key: str = "") -> Any:
    """Return data without its null and empty fields. Roles and the contents of free-form mappings are kept."""
    if not isinstance(data, dict) or key in _FREE_FORM_FIELDS:
        return data
    pairs = ((name, without_empty_fields(value, name)) for name, value in data.items())
    return {name: value for name, value in pairs if value not in (None, {}, []) or name in ROLES}


def _move_shared_to_engine(deployment: dict[str, Any]) -> None:
    """Move the flags, variables and wrapper that all roles have in common to the engine."""
    roles = [deployment[role] for role in ROLES if role in deployment]
    for part in ("args", "env"):
        per_role = [role.get(part, {}) for role in roles]
        shared = {key: value for key, value in per_role[0].items() if all(role.get(key) == value for role in per_role)}
        deployment["engine"] = {**deployment["engine"], part: {**deployment["engine"].get(part, {}), **shared}}
        for role, settings in zip(roles, per_role, strict=True):
            role[part] = {name: value for name, value in settings.items() if name not in shared}
    if len({str(role.get("wrapper")) for role in roles}) == 1 and len(roles) > 1:
        for role in roles:
            deployment["engine"]["wrapper"] = role.pop("wrapper", None)


def _cluster_for(bench: Benchmark) -> ClusterSpec:
    """Return a cluster to check a recipe on. If the recipe names no hardware, choose a type that can run it."""
    if bench.deployment.hardware:
        return ClusterSpec()
    on_amd = bench.deployment.engine.kind == "atom" or "mori" in str(bench.deployment.to_dict())
    return ClusterSpec(hardware="mi355x" if on_amd else "h100")


def _shared_settings(parts: Sequence[dict[str, Any]], free: bool = False) -> dict[str, Any]:
    """Return the settings that all `parts` have. In a `free` (free-form) mapping, only whole values are shared."""
    common = {}
    for key, first in parts[0].items():
        if all(key in part and part[key] == first for part in parts):
            common[key] = first
        elif not free and all(isinstance(part.get(key), dict) for part in parts):
            inner = _shared_settings([part[key] for part in parts], key in _FREE_FORM_FIELDS)
            if key not in _IDENTIFIED_BY or _IDENTIFIED_BY[key] in inner:
                common[key] = inner
    return common


def _differences(variant: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in which a variant differs from the base."""
    return {
        key: _differences(value, base[key]) if isinstance(base.get(key), dict) and isinstance(value, dict) else value
        for key, value in variant.items()
        if key not in base or value != base[key]
    }
