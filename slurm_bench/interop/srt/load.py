"""What an srt-slurm recipe measures, and how long it may take."""

from __future__ import annotations

import re
from typing import Any

from slurm_bench.interop import draft as shared
from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt.sections import section, time_of
from slurm_bench.spec.load import Accuracy
from slurm_bench.stack.base import whole
from slurm_bench.stack.engines import ENGINES

_ACCURACY = {"gsm8k": "gsm8k", "gsm8k-bench": "gsm8k", "mmlu": "mmlu", "gpqa": "gpqa_diamond_cot_zeroshot"}


def concurrencies(benchmark: dict[str, Any]) -> list[int]:
    env = benchmark.get("env") or {}
    return [
        int(n)
        for n in re.findall(
            r"\d+", str(benchmark.get("concurrencies") or env.get("CONC") or env.get("CONC_LIST") or "")
        )
    ]


def load(config: dict[str, Any], draft: Draft) -> dict[str, Any]:
    benchmark = section(config, "benchmark")
    kind, levels, env = benchmark.get("type"), concurrencies(benchmark), benchmark.get("env") or {}
    read, extra = ["type", "concurrencies", "isl", "osl"], {}
    isl, osl = benchmark.get("isl") or env.get("ISL"), benchmark.get("osl") or env.get("OSL")
    if not isl and re.search("agentic|agentx", f"{benchmark.get('command')} {config.get('name')}", re.IGNORECASE):
        made = shared.agentx(env.get("DURATION"), draft)
    elif isl and osl:
        rate = str(benchmark.get("req_rate") or "inf")
        made = {
            "window": "whole",
            "isl": int(isl),
            "osl": int(osl),
            "range_ratio": benchmark.get("random_range_ratio", 0.8),
            "requests": f"${{{{ {int(benchmark['num_prompts_mult'])} * concurrency }}}}"
            if "num_prompts_mult" in benchmark
            else None,
            "warmup": f"${{{{ {int(benchmark.get('num_warmup_mult', 2))} * concurrency }}}}",
            "rate": None if "inf" in rate else float(rate),
        }
        read += ["random_range_ratio", "num_prompts_mult", "num_warmup_mult", "req_rate"]
        draft.note(f"The built-in client replaces {kind}, with the same lengths and counts.")
    else:
        made = {"isl": 1024, "osl": 128}
        draft.note(f"The benchmark {kind} gives no lengths. The load is a placeholder: set isl and osl.")
    if kind in _ACCURACY:
        fields = {
            "limit": "num_examples",
            "max_tokens": "max_tokens",
            "concurrency": "num_threads",
            "fewshot": "num_shots",
        }
        extra = {
            "accuracy": {"task": _ACCURACY[kind], **{ours: benchmark.get(theirs) for ours, theirs in fields.items()}}
        }
        read += fields.values()
        draft.note(
            f"{kind} runs as lm-eval's {_ACCURACY[kind]}, whose prompts and scores may differ. It has no floor yet."
        )
    if not levels:
        draft.note("The source gives no concurrency, so it is 1. Set load.concurrency.")
    draft.leftovers("benchmark.", benchmark, read)
    return {"load": {**made, "concurrency": levels or [1]}, **extra}


def timeouts(config: dict[str, Any], draft: Draft) -> dict[str, Any]:
    slurm, health = section(config, "slurm"), section(config, "health_check")
    draft.leftovers("slurm.", slurm, ("time_limit",))
    draft.leftovers("health_check.", health, ("max_attempts", "interval_seconds"))
    startup = int(health.get("max_attempts", 180)) * int(health.get("interval_seconds", 10)) if health else None
    return {"startup": startup, "job": time_of(slurm.get("time_limit"))}


def fit_answers(accuracy: dict[str, Any], deployment: dict[str, Any], draft: Draft) -> None:
    """An engine refuses a request that may outgrow its context."""
    flag = ENGINES[deployment["engine"]["kind"]].context_flag
    parts = [deployment.get(part) or {} for part in ("engine", "workers", "prefill", "decode")]
    contexts = [whole(part.get("args", {}).get(flag)) for part in parts]
    context = min(filter(None, contexts), default=None)
    asked = whole(accuracy["max_tokens"]) or Accuracy.model_fields["max_tokens"].default
    if context and asked >= context:
        accuracy["max_tokens"] = context // 2
        draft.note(f"Answers of {asked} tokens do not fit a {flag} of {context}, so max_tokens is {context // 2}.")
