"""This module reads how a checkpoint is quantized: the bits of each weight, with its share of the scales."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.stack.memory.families import NotUnderstood

FP8 = 8.0
MXFP4 = 4 + 8 / 32
NVFP4 = 4 + 8 / 16
_BY_NAME = {"MXFP4": MXFP4, "FP4": NVFP4, "W4": 4.125, "INT4": 4.125, "MXFP8": 8 + 8 / 32, "FP8": FP8, "8": 8.0}
"""The bits of the first of these words that the name of a ModelOpt algorithm holds."""
_EXCEPTIONS = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_RENAMED = (
    (r"^((language_model|model|backbone|transformer)\.)+", ""),
    (r"\b(block_sparse_moe|feed_forward|ffn)\b|\bmixer(?=\.(shared_experts|experts|down_proj))", "mlp"),
    (r"\bmixer(?=\.[qkvo]_proj)", "self_attn"),
    (r"\bshared_(expert|mlp)\b", "shared_experts"),
    (r"\bexperts\.(\d+\b|down_proj|gate_up_proj).*", "experts"),
    (r"\bq_proj\b", "q_b_proj"),
)
"""Substitutions that bring the module names of different families to one spelling."""


def _normalize(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


class Modules:
    """The modules that a list of names, globs and `re:` patterns selects, with all that lies below them."""

    def __init__(self, patterns: Iterable[str]) -> None:
        given = list(map(str, patterns))
        names = {_normalize(pattern) for pattern in given if not pattern.startswith("re:")}
        self._names = {name for name in names if "*" not in name}
        self._globs = [re.compile(fnmatch.translate(name)) for name in names - self._names]
        self._expressions = [re.compile(pattern[3:]) for pattern in given if pattern.startswith("re:")]

    def __bool__(self) -> bool:
        return bool(self._names or self._globs or self._expressions)

    def __contains__(self, name: str) -> bool:
        words = _normalize(name).split(".")
        parents = [".".join(words[:end]) for end in range(1, len(words) + 1)]
        endings = [".".join(words[start:]) for start in range(len(words))]
        if not self._names.isdisjoint((*parents, *endings, *words)):
            return True
        if any(glob.match(parent) for parent in parents[-2:] for glob in self._globs):
            return True
        spellings = (f"model.{name}", f"model.{name}.0.down_proj") if words[-1] == "experts" else (f"model.{name}",)
        return any(expression.match(spelling) for expression in self._expressions for spelling in spellings)


@dataclass(frozen=True)
class Quantization:
    bits: tuple[float, ...] = ()
    """The bits of a linear layer's weight. There are several if the file leaves them open, and none if unquantized."""
    exceptions: Modules = field(default_factory=lambda: Modules(()))
    by_module: tuple[tuple[Modules, float], ...] = ()
    """The bits of modules that the file names, in a checkpoint of mixed precision."""
    only_experts: bool = False
    kv_bits: float | None = None
    """The bits of the KV cache that the checkpoint asks for."""

    @property
    def fewest_bits(self) -> float | None:
        return min((*self.bits, *(bits for _, bits in self.by_module)), default=None)


def _bits_by_name(algorithm: object) -> float:
    for word, bits in _BY_NAME.items():
        if word in str(algorithm).upper():
            return bits
    raise NotUnderstood(f'fit does not know its quantization, "{algorithm!s:.40}".')


def _bits_of_scheme(weights: Mapping[str, Any]) -> float:
    """Return the bits of a compressed-tensors or Quark scheme. A group of floats has a scale of one byte."""
    kind = str(weights.get("type") or weights.get("dtype"))
    bits = weights.get("num_bits") or int(re.findall(r"\d+", kind)[0])
    group = weights.get("group_size") or 0
    scale_bits = 16 if "int" in kind else 8
    return float(bits + (scale_bits / group if group > 0 else 0))


def _kv_bits(settings: Mapping[str, Any]) -> float | None:
    scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        return NVFP4 if scheme.get("num_bits") == 4 else FP8
    return _bits_by_name(scheme) if scheme else None


def _named_modules(settings: Mapping[str, Any]) -> dict[float, list[str]]:
    """Return the modules that the settings name, by their bits. The name `Linear` stands for all the others."""
    named: dict[float, list[str]] = {}
    for name, layer in (settings.get("quantized_layers") or {}).items():
        named.setdefault(_bits_by_name(layer["quant_algo"]), []).append(name)
    if named:
        return named
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            named.setdefault(_bits_of_scheme(group["weights"]), []).extend(group.get("targets") or ["Linear"])
    for name, scheme in (settings.get("layer_quant_config") or {}).items():
        named.setdefault(_bits_of_scheme(scheme["weight"]), []).append(name)
    return named


def _usual_bits(settings: Mapping[str, Any]) -> tuple[float, ...]:
    """Return the bits that the method implies for linear layers, or each possibility if the method leaves them open."""
    method, algorithm = str(settings.get("quant_method")).lower(), settings.get("quant_algo")
    if algorithm:
        return (NVFP4, FP8) if algorithm == "MIXED_PRECISION" else (_bits_by_name(algorithm),)
    if weights := (settings.get("global_quant_config") or {}).get("weight"):
        return (_bits_of_scheme(weights),)
    if bits := settings.get("bits") or settings.get("w_bit"):
        group = settings.get("group_size") or settings.get("q_group_size") or 128
        return (bits + ((16 + bits) / group if group > 0 else 0),)  # A group has a scale and a zero point.
    if method == "bitsandbytes":
        return (FP8,) if settings.get("load_in_8bit") else (NVFP4, 4.125)
    if method == "compressed-tensors":
        return (FP8,) if settings.get("format") in ("float-quantized", "int-quantized") else (4.125, NVFP4, FP8)
    return (MXFP4, FP8) if method == "quark" else (_bits_by_name(method),)


def read_quantization(in_config: Mapping[str, Any], in_own_file: Mapping[str, Any]) -> Quantization:
    """Read `quantization_config`, and a file such as hf_quant_config.json. Raise `NotUnderstood` for an unknown one."""
    settings: dict[str, Any] = {}
    for source in (in_own_file, in_config):
        settings |= source.get("quantization") or source
    if not settings:
        return Quantization()
    named = _named_modules(settings)
    usual = tuple(bits for bits, names in named.items() if "Linear" in names)
    if not usual and (not named or "layer_quant_config" in settings):
        only_kv_cache = "quant_algo" in settings and not settings["quant_algo"]
        usual = () if only_kv_cache else _usual_bits(settings)
    return Quantization(
        bits=usual,
        exceptions=Modules(name for key in _EXCEPTIONS for name in settings.get(key) or ()),
        by_module=tuple((Modules(names), bits) for bits, names in named.items() if "Linear" not in names),
        only_experts=settings.get("quant_method") == "mxfp4",
        kv_bits=_kv_bits(settings),
    )
