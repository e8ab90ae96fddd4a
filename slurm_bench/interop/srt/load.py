"""Import the load, the accuracy check and the time limits of an srt-slurm recipe."""

import re
from typing import Any

from slurm_bench.interop import translate
from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt.document import section, with_time_unit
from slurm_bench.spec.load import Accuracy
from slurm_bench.stack.base import as_int
from slurm_bench.stack.engines import ENGINES

_LM_EVAL_TASKS = {"gsm8k": "gsm8k", "gsm8k-bench": "gsm8k", "mmlu": "mmlu", "gpqa": "gpqa_diamond_cot_zeroshot"}
"""The lm-eval task that replaces each of srt-slurm's accuracy benchmarks."""
_EVAL_KEYS = {"limit": "num_examples", "max_tokens": "max_tokens", "concurrency": "num_threads", "fewshot": "num_shots"}
"""srt-slurm's key for each field of `accuracy`."""


def concurrencies(benchmark: dict[str, Any]) -> list[int]:
    env = benchmark.get("env") or {}
    written = benchmark.get("concurrencies") or env.get("CONC") or env.get("CONC_LIST") or ""
    return [int(number) for number in re.findall(r"\d+", str(written))]


def _per_stream(requests: Any) -> str:
    """Return the expression for this many requests per unit of concurrency."""
    return f"${{{{ {int(requests)} * concurrency }}}}"


def read_load(config: dict[str, Any], draft: Draft) -> dict[str, Any]:
    """Return the `load` section for a recipe, and an `accuracy` section if its benchmark is an evaluation."""
    benchmark = section(config, "benchmark")
    kind, levels, env = benchmark.get("type"), concurrencies(benchmark), benchmark.get("env") or {}
    read, extra = ["type", "concurrencies", "isl", "osl", "client_dedicated_node"], {}
    isl, osl = benchmark.get("isl") or env.get("ISL"), benchmark.get("osl") or env.get("OSL")
    if not isl and re.search("agentic|agentx", f"{benchmark.get('command')} {config.get('name')}", re.IGNORECASE):
        load = translate.agentx_load(env.get("DURATION"), draft)
    elif isl and osl:
        rate = str(benchmark.get("req_rate") or "inf")
        load = {
            "window": "whole",
            "isl": int(isl),
            "osl": int(osl),
            "range_ratio": benchmark.get("random_range_ratio", 0.8),
            "requests": _per_stream(benchmark["num_prompts_mult"]) if "num_prompts_mult" in benchmark else None,
            "warmup": _per_stream(benchmark.get("num_warmup_mult", 2)),
            "rate": None if "inf" in rate else float(rate),
        }
        read += ["random_range_ratio", "num_prompts_mult", "num_warmup_mult", "req_rate"]
        draft.note(f"The built-in client replaces {kind}, with the same lengths and counts.")
    else:
        load = {"isl": 1024, "osl": 128}
        draft.note(f"The benchmark {kind} gives no lengths. The load is a placeholder: set isl and osl.")
    if kind in _LM_EVAL_TASKS:
        task = _LM_EVAL_TASKS[kind]
        extra["accuracy"] = {"task": task, **{ours: benchmark.get(theirs) for ours, theirs in _EVAL_KEYS.items()}}
        read += _EVAL_KEYS.values()
        draft.note(f"{kind} runs as lm-eval's {task}, whose prompts and scores may differ. It has no floor yet.")
    if not levels:
        draft.note("The source gives no concurrency, so it is 1. Set load.concurrency.")
    draft.note_unread("benchmark.", benchmark, read)
    return {"load": {**load, "concurrency": levels or [1]}, **extra}


def read_timeouts(config: dict[str, Any], draft: Draft) -> dict[str, Any]:
    slurm, health = section(config, "slurm"), section(config, "health_check")
    draft.note_unread("slurm.", slurm, ("time_limit",))
    draft.note_unread("health_check.", health, ("max_attempts", "interval_seconds"))
    startup = int(health.get("max_attempts", 180)) * int(health.get("interval_seconds", 10)) if health else None
    return {"startup": startup, "job": with_time_unit(slurm.get("time_limit"))}


def fit_max_tokens(accuracy: dict[str, Any], deployment: dict[str, Any], draft: Draft) -> None:
    """Lower the accuracy check's `max_tokens` if it does not fit the context length, as engines refuse that."""
    flag = ENGINES[deployment["engine"]["kind"]].context_flag
    parts = [deployment.get(part) or {} for part in ("engine", "workers", "prefill", "decode")]
    contexts = [as_int(part.get("args", {}).get(flag)) for part in parts]
    context = min(filter(None, contexts), default=None)
    max_tokens = as_int(accuracy["max_tokens"]) or Accuracy.model_fields["max_tokens"].default
    if context and max_tokens >= context:
        accuracy["max_tokens"] = context // 2
        draft.note(
            f"Responses of {max_tokens} tokens do not fit a {flag} of {context}, so max_tokens is {context // 2}."
        )
