"""Whether a load that ran is a measurement of what was asked."""

from __future__ import annotations

from slurm_bench.common.faults import Fault
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Metrics
from slurm_bench.metrics import steady
from slurm_bench.metrics.tally import Tally

_REACHED = 0.5
_STRAY_HITS = 0.05
_ENDS_EARLY = "With ignore_eos: false, answers may end early. To allow that, set load.tolerance.output_tokens: 1."


def judge(tally: Tally, load: LoadPlan, server_input_tokens: float | None = None) -> Fault | None:
    """`server_input_tokens` is the engines' own counter, for a client that reports only its own count."""
    tolerance, sent = load.tolerance, tally.completed + tally.failed
    if tally.objection:
        return Fault("client", tally.objection, hint="Read the client's own files, in the attempt's folder.")
    if not sent and load.duration:
        headline = f"load.duration ({load.duration:g} s) was too short for one request."
        return Fault("request_errors", headline, hint="Make it many times as long as a request takes.")
    if not sent:
        return Fault("request_errors", "The client reported no request.", hint="Read the client's log.")
    if not tally.completed or tally.failed > tolerance.failed_requests * sent:
        common = f" Most often: {tally.errors.most_common(1)[0][0]}" if tally.errors else ""
        allowed = f"{tolerance.failed_requests:.0%} may"
        return Fault("request_errors", f"{tally.failed} of {sent} requests failed, and {allowed}.{common}")
    if load.requests and not (load.duration or load.precision) and load.sets_lengths and sent < load.requests:
        return Fault("request_errors", f"{load.requests} requests were asked for, and the client reported {sent}.")
    if tally.uncounted:
        hint = "The server must report `usage` in its stream."
        return Fault("token_mismatch", f"{tally.uncounted} of {sent} answers came without token counts.", hint=hint)
    if tally.empty > tolerance.failed_requests * sent:
        return Fault("token_mismatch", f"{tally.empty} of {sent} answers had 0 tokens.", hint="Read the servers' logs.")
    counted = {"input": tally.input_tokens, "output": tally.output_tokens}
    off: dict[str, float] = dict(tally.off)
    if server_input_tokens is not None:
        counted["input"] = round(server_input_tokens * tally.completed / (sent + load.warmup))
        off["input"] = max(0, abs(counted["input"] - tally.asked["input"]) - tally.slack * tally.completed)
    for side in ("input", "output"):
        asked, allowed = tally.asked[side], getattr(tolerance, f"{side}_tokens")
        if asked and off[side] > allowed * asked:
            return Fault(
                "token_mismatch",
                f"The server counted {counted[side] / tally.completed:.0f} {side} tokens a request where "
                f"{asked / tally.completed:.0f} were asked for: {off[side] / asked:.1%} off, "
                f"and {allowed:.1%} is allowed.",
                hint=_ENDS_EARLY if side == "output" and not load.ignore_eos else None,
            )
    return None


def judge_load(tally: Tally, load: LoadPlan, figures: Metrics, template_tokens: float) -> Fault | None:
    """Whether the servers were put under the load that the point names. `figures` are those of their telemetry."""
    if not load.sets_lengths:
        return None
    if not load.is_open and load.client != "builtin" and tally.has_starts:
        peak = max(level for _, level in steady.in_flight(tally))
        if peak < _REACHED * min(load.concurrency, len(tally.ends)):
            headline = f"Concurrency {load.concurrency} was not reached: at most {peak} requests were in flight."
            return Fault("client", headline, hint="Check that the client gets the concurrency, and has enough cores.")
    hits, length = figures["prefix_hit_rate"], tally.input_tokens / max(1, tally.completed)
    # A preempted request finds its own prompt again, and a custom client's prompts are not known.
    if not hits or not length or load.turns > 1 or figures["preemptions"] or load.client == "custom":
        return None
    expected = (load.shared_prefix + template_tokens + 3) / length
    if load.client != "builtin":  # Its warm-up may repeat one prompt, and the counters hold that too.
        expected += (load.warmup + 2) / (tally.completed + load.warmup + 1)
    if hits <= expected + _STRAY_HITS:
        return None
    headline = f"The prefix cache hit {hits:.0%} of the input tokens, where the prompts share {min(expected, 1):.0%}."
    return Fault("cache_hits", headline)


def judge_transfer(figures: Metrics, load: LoadPlan) -> Fault | None:
    share, allowed = figures["decode_prefill_share"] or 0, load.tolerance.decode_prefill
    if share <= allowed:
        return None
    failures = figures["kv_transfer_failures"]
    failed = f" {failures:.0f} KV transfers failed." if failures else ""
    return Fault(
        "kv_transfer",
        f"The decode workers computed {share:.0%} of the prompts' tokens themselves, and {allowed:.0%} is allowed: "
        f"this is not a disaggregated result.{failed}",
    )
