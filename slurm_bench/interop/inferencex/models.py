"""Assemble one role's flags from InferenceX's per-model flags, in the same way as InferenceX's launch script."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.spec.parsing import pasted_flags
from slurm_bench.spec.parsing.pasted_flags import flag_name

_MODES = ("dp", "no_dp", "ep_only")
_FORMULA_CONSTANTS = {"MORI_MAX_DISPATCH_TOKENS_PREFILL": 8192, "MORI_MAX_DISPATCH_TOKENS_DECODE": 512}
"""The variables that InferenceX's script exports before it evaluates a formula of the models file."""
_ATOM_FLAGS = {
    "block_size": ("block-size", 16),
    "mem_frac_static": ("gpu-memory-utilization", 0.85),
    "max_num_seqs": ("max-num-seqs", 256),
    "max_model_len": ("max-model-len", None),
    "max_num_batched_tokens": ("max-num-batched-tokens", None),
    "scheduler_delay_factor": ("scheduler-delay-factor", None),
    "online_quant_config": ("online-quant-config", None),
}
"""Each key of ATOM's models file, with its flag and the default that InferenceX's script uses."""


def find_flags(models: dict[str, Any], model: str, agentic: bool) -> dict[str, Any] | None:
    """Return a model's entry in a models file, or None. An entry for the kind of load is preferred."""
    name = str(model).rpartition("/")[2]
    for key in (f"{name}-AgentX" if agentic else f"{name}-DI", name):
        if isinstance(models.get(key), dict):
            return dict(models[key])
    return None


def _evaluate_product(formula: str, gpus: int) -> int:
    """Evaluate a formula that multiplies numbers and known names, for a worker of `gpus` GPUs."""
    names = {**_FORMULA_CONSTANTS, "PREFILL_TP_SIZE": gpus, "DECODE_TP_SIZE": gpus}
    factors = [word.strip() for word in formula.split("*")]
    if not all(word.isdecimal() or word in names for word in factors):
        raise Unsupported(f"the models file has a formula that is not a product of known names: {formula[:80]}")
    return math.prod(names.get(word) or int(word) for word in factors)


def _as_flag(key: str, value: Any, gpus: int) -> tuple[str, Any]:
    """Return the flag and its value for one key of a role's section in the models file."""
    if key == "cuda_graph_bs_range" and (ends := re.fullmatch(r"(\d+)-(\d+)", str(value))):
        return "cuda-graph-bs", f"${{{{ range({int(ends[1])}, {int(ends[2]) + 1}) }}}}"
    if key == "cuda_graph_bs":
        return "cuda-graph-bs", [int(size) for size in re.findall(r"\d+", str(value))]
    if key == "chunked_prefill_size":
        return flag_name(key), _evaluate_product(str(value), gpus)
    return flag_name(key.replace("disagg_", "disaggregation_")), value


def detect_engine(flags: dict[str, Any]) -> str:
    """Return the engine that a model's entry is written for, judging by its keys."""
    if "kv_cache_flags" in flags:
        return "atom"
    return "sglang" if "base_flags" in flags else "vllm"


def _flags_in(text: object) -> dict[str, Any]:
    return dict(pasted_flags.flags_in(pasted_flags.split_words(str(text or ""))))


def _variables_in(*texts: object) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for text in texts for pair in str(text or "").split())


def _atom_settings(
    flags: dict[str, Any], role: str, workers: dict[str, Any], mtp_tokens: int, top_concurrency: int
) -> tuple[dict[str, Any], dict[str, str]]:
    dp = workers.get("dp", 1) > 1
    mode = "ep_dp" if workers.get("ep", 1) > 1 else "tp_dp"
    args = {"trust-remote-code": True, "no-enable-prefix-caching": True, **_flags_in(flags["kv_cache_flags"])}
    args |= {flag: flags.get(key, default) for key, (flag, default) in _ATOM_FLAGS.items()}
    if dp:
        args |= _flags_in(flags.get(f"{role}_{mode}_flags", flags.get(f"{mode}_flags")))
        args["online-quant-config"] = flags.get("online_quant_dpa_config", args["online-quant-config"])
    if mtp_tokens and flags.get("mtp_flags"):
        args |= _flags_in(f"{flags['mtp_flags']} {mtp_tokens}")
    if role == "decode":
        sizes = json.dumps([1, 2, 4, *range(8, 257, 8)], separators=(",", ":"))
        args |= {"max-num-seqs": top_concurrency, "cudagraph-capture-sizes": sizes}
    env = _variables_in(flags.get(f"{mode}_env") if dp else None, flags.get("env"))
    return {name: value for name, value in args.items() if value is not None}, env


def role_settings(
    flags: dict[str, Any] | None,
    role: str,
    workers: dict[str, Any],
    mtp_tokens: int,
    top_concurrency: int,
    agentic: bool,
    draft: Draft,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a role's `args` and `env`, from the model's entry `flags` in the models file.

    `mtp_tokens` is the number of speculative steps, and 0 turns speculative decoding off.
    """
    if not flags:
        return {}, {}
    if detect_engine(flags) == "atom":
        return _atom_settings(flags, role, workers, mtp_tokens, top_concurrency)
    flag_keys = [f"{name}_flags" for name in ("base", "mtp", "dp", "ep", "prefill", "decode")]
    env_keys = ("env", "prefill_env", "decode_env")
    draft.note_unread("The models file's ", flags, (*flag_keys, *env_keys, "prefill", "decode"))
    dp, ep, gpus = workers.get("dp", 1) > 1, workers.get("ep", 1) > 1, workers.get("tp", 1) * workers.get("dp", 1)
    args: dict[str, Any] = {}
    for name, applies in {"base": True, role: True, "ep": ep, "dp": dp, "mtp": mtp_tokens > 0}.items():
        if applies:
            args |= _flags_in(flags.get(f"{name}_flags"))
    if mtp_tokens and flags.get("mtp_flags"):
        args |= {"speculative-num-steps": mtp_tokens, "speculative-num-draft-tokens": mtp_tokens + 1}
    section = flags.get(role) or {}
    without_dp = "ep_only" if ep and "ep_only" in section else "no_dp"
    mode = "dp" if dp else without_dp
    role_section = {**{key: value for key, value in section.items() if key not in _MODES}, **(section.get(mode) or {})}
    args |= dict(_as_flag(key, value, gpus) for key, value in role_section.items())
    env = _variables_in(flags.get("env"), flags.get(f"{role}_env"))

    def follow_script(name: str, value: Any, why: str) -> None:
        if args.get(name) != value:
            before = args.get(name) or "not set"
            draft.note(f"{role}: --{name} is {before} in the models file; as in InferenceX's script, {why}.")
            args[name] = value

    if section and role == "decode":
        follow_script("chunked-prefill-size", None, "decode does not get it")
        inherited = ((flags.get("prefill") or {}).get(mode) or {}).get("context_length")
        follow_script("context-length", args.get("context-length") or inherited, "decode takes prefill's")
    if section and dp and ep:
        follow_script("max-running-requests", max(top_concurrency, gpus), "it becomes the highest concurrency")
    if args.get("disable-cuda-graph"):
        follow_script("cuda-graph-bs", None, "it is left out when graphs are off")
    if agentic and args.get("disable-radix-cache"):
        follow_script("disable-radix-cache", None, "an agentic load keeps the cache")
    if args.get("enable-two-batch-overlap"):
        env["MORI_ENABLE_SDMA"] = "true"
    return {name: value for name, value in args.items() if value is not None}, env
