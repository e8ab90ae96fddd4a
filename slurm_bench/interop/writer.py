"""Turn a draft into a recipe that plans, with what its variants share written once."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from slurm_bench import markup
from slurm_bench.errors import FieldError, InputError
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.plan.resolve import resolve
from slurm_bench.plan.site import Site
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.expand import expand

_ROLES = ("workers", "prefill", "decode")
_FREE = ("args", "env", "files")
"""The user's own mappings."""
_IDENTIFIED_BY = {"router": "kind", "client": "kind", "accuracy": "task", "store": "command", "lmcache": "command"}


def tidy(data: Any, key: str = "") -> Any:
    """Without the fields that hold nothing. The user's own mappings are left as they are."""
    if not isinstance(data, dict) or key in _FREE:
        return data
    pairs = ((name, tidy(value, name)) for name, value in data.items())
    return {name: value for name, value in pairs if value not in (None, {}, []) or name in _ROLES}


def _hoist(deployment: dict[str, Any]) -> None:
    """What every role has belongs on the engine."""
    roles = [deployment[role] for role in _ROLES if role in deployment]
    for part in ("args", "env"):
        own = [role.get(part, {}) for role in roles]
        everywhere = {name: value for name, value in own[0].items() if all(other.get(name) == value for other in own)}
        deployment["engine"] = {**deployment["engine"], part: {**deployment["engine"].get(part, {}), **everywhere}}
        for role, settings in zip(roles, own, strict=True):
            role[part] = {name: value for name, value in settings.items() if name not in everywhere}
    if len({str(role.get("wrapper")) for role in roles}) == 1 and len(roles) > 1:
        for role in roles:
            deployment["engine"]["wrapper"] = role.pop("wrapper", None)


def _cluster_for(bench: Benchmark) -> ClusterSpec:
    """A recipe without hardware is checked on some that can run it."""
    if bench.deployment.hardware:
        return ClusterSpec()
    on_amd = bench.deployment.engine.kind == "atom" or "mori" in str(bench.deployment.to_dict())
    return ClusterSpec(hardware="mi355x" if on_amd else "h100")


def checked(variant: dict[str, Any], draft: Draft) -> tuple[dict[str, Any], set[str]]:
    """The variant as it will be written, and its points' digests. A flag that is refused is dropped, with a note."""
    variant = tidy(draft.without_secrets(variant))
    for _ in range(8):
        try:
            bench = Benchmark.parse({"name": draft.name, **variant})
            points = resolve(expand(bench, {}), bench, Site(_cluster_for(bench), rehearse=False), {})[0]
        except InputError as error:
            cause = error.__context__ if isinstance(error.__context__, FieldError) else error
            path = cause.path if isinstance(cause, FieldError) else ()
            if len(path) != 4 or path[1] not in _ROLES or path[2] not in ("args", "env"):
                raise Unsupported(str(error)) from None
            value = variant["deployment"][path[1]][path[2]].pop(path[3])
            draft.note(f"{path[3]} ({value}) is dropped: {error}")
        else:
            _hoist(variant["deployment"])
            return tidy(variant), {point.digest for point in points}
    raise Unsupported("too many of its flags are refused")


def _shared(parts: Sequence[dict[str, Any]], free: bool = False) -> dict[str, Any]:
    common = {}
    for key, first in parts[0].items():
        values = [part.get(key) for part in parts]
        if all(key in part and value == first for part, value in zip(parts, values, strict=True)):
            common[key] = first
        elif not free and all(isinstance(value, dict) for value in values):
            inner = _shared([part[key] for part in parts], key in _FREE)
            if key not in _IDENTIFIED_BY or _IDENTIFIED_BY[key] in inner:
                common[key] = inner
    return common


def _own(whole: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _own(value, base[key]) if isinstance(base.get(key), dict) and isinstance(value, dict) else value
        for key, value in whole.items()
        if key not in base or value != base[key]
    }


def recipe(draft: Draft) -> dict[str, Any]:
    variants = list(draft.variants.values())
    base = tidy(_shared(variants))
    first, deployment = variants[0]["deployment"], base.setdefault("deployment", {})
    deployment.setdefault("model", first["model"])
    deployment["engine"] = {"kind": first["engine"]["kind"], **deployment.get("engine", {})}
    base.setdefault("load", {})
    if len(variants) == 1:
        return {"name": draft.name, **base}
    return {
        "name": draft.name,
        **base,
        "variants": {name: _own(variant, base) for name, variant in draft.variants.items()},
    }


def as_text(data: dict[str, Any], origin: str, notes: Sequence[str]) -> str:
    lines = [f"Imported from {' '.join(origin.split())}."]
    for note in notes:
        lines += textwrap.wrap(
            note, 116, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    return "".join(f"# {markup.printable(line)}\n" for line in lines) + yamlio.dump(data)
