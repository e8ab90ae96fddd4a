"""This module tells which release of SGLang a recipe runs, and lists what its releases get wrong."""

from __future__ import annotations

from collections.abc import Mapping

from slurm_bench.errors import FieldPath
from slurm_bench.spec.backends import MegaMoE
from slurm_bench.spec.engines import Program, SGLang
from slurm_bench.stack.base import Role, Route, as_int, version_key
from slurm_bench.stack.releases import KnownFault, Product, Release, in_image_name

LATEST = (1, 1)
"""The release that the tag `latest` is taken to be."""
INCREMENTAL = "incremental-streaming-output"
INCREMENTAL_SINCE = (0, 5, 12)
INCREMENTAL_COMPLETIONS_SINCE = (0, 5, 17)
"""The first release whose /v1/completions takes account of `INCREMENTAL`."""


def release(image: str | None, aliases: Mapping[str, str], engine: Program | None = None) -> Release:
    """Return SGLang's release from `engine.version`, the image's name or its alias. It is empty if unknown."""
    if isinstance(engine, SGLang) and engine.version:
        return version_key(engine.version)
    if aliases.get(image or "", image or "").endswith("lmsysorg/sglang:latest"):
        return LATEST
    return in_image_name(r"sglang[a-z-]*[:_+-]v?(\d+\.\d+\.\d+)", image, aliases)


def detect_release(role: Role) -> Release:
    return release(role.image, role.aliases, role.deployment.engine)


def has_several_tokenizers(role: Role) -> bool:
    return (as_int(role.args.get("tokenizer-worker-num")) or 1) > 1


def _key_with_several_tokenizers(role: Role) -> FieldPath | None:
    router = role.deployment.router
    has_key = role.key_flags or (router and router.args.get("api-key"))
    return role.arg_path("tokenizer-worker-num") if has_key and has_several_tokenizers(role) else None


def _megamoe_on_amd(role: Role) -> FieldPath | None:
    return role.path("moe") if isinstance(role.workers.moe, MegaMoE) and role.hardware.vendor == "amd" else None


def _incremental(role: Role) -> FieldPath | None:
    return role.arg_path(INCREMENTAL) if role.args.get(INCREMENTAL) else None


_SGLANG = Product("SGLang", detect_release)
FAULTS = (
    KnownFault(
        _SGLANG,
        (1, 0),
        _key_with_several_tokenizers,
        combination="is above 1 beside an API key",
        effect="refuses or ignores the key",
        workaround="remove one of them",
    ),
    KnownFault(
        _SGLANG,
        (0, 5, 21),
        _megamoe_on_amd,
        combination="is MegaMoE on AMD",
        effect="has no kernel for it",
        workaround="use moe: mori",
    ),
)
STREAMING_FAULT = KnownFault(
    _SGLANG,
    INCREMENTAL_COMPLETIONS_SINCE,
    _incremental,
    combination="is on for a client of /v1/completions",
    effect="cuts text out of each chunk",
    workaround="remove the flag",
    routes=(Route.COMPLETIONS,),
)
"""This fault is in SGLang's own HTTP server, so it does not show behind Dynamo."""
