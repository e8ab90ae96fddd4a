"""Check that a load that has run is a valid measurement of what was asked. Each check returns a fault or None."""

from __future__ import annotations

from slurm_bench.common.faults import Fault
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Metrics
from slurm_bench.metrics import steady
from slurm_bench.metrics.tally import Tally

_MIN_CONCURRENCY_SHARE = 0.5
"""An external client must reach this share of the concurrency at least once."""
_HIT_RATE_MARGIN = 0.05
"""How far the prefix cache's hit rate may exceed the share of tokens that the prompts have in common."""
_EARLY_EOS_HINT = "With ignore_eos: false, answers may end early. To allow that, set load.tolerance.output_tokens: 1."


def check_request_counts(tally: Tally, load: LoadPlan, server_input_tokens: float | None = None) -> Fault | None:
    """Check the counts of requests, of failures and of tokens against the load and its tolerances.

    `server_input_tokens` is the engines' counter. It is given for a client that reports only its own input counts.
    """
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
            headline = (
                f"The server counted {counted[side] / tally.completed:.0f} {side} tokens a request where "
                f"{asked / tally.completed:.0f} were asked for: {off[side] / asked:.1%} off, "
                f"and {allowed:.1%} is allowed."
            )
            may_end_early = side == "output" and not load.ignore_eos
            return Fault("token_mismatch", headline, hint=_EARLY_EOS_HINT if may_end_early else None)
    return None


def check_applied_load(tally: Tally, load: LoadPlan, telemetry: Metrics, template_tokens: float) -> Fault | None:
    """Check that the concurrency was reached, and that the prefix cache did not make the load lighter.

    `template_tokens` is the number of tokens that the server adds to every prompt, as with a chat template.
    """
    if not load.sets_lengths:
        return None
    if not load.is_open and load.client != "builtin" and tally.has_starts:
        peak = max(count for _, count in steady.in_flight(tally))
        if peak < _MIN_CONCURRENCY_SHARE * min(load.concurrency, len(tally.ends)):
            headline = f"Concurrency {load.concurrency} was not reached: at most {peak} requests were in flight."
            return Fault("client", headline, hint="Check that the client gets the concurrency, and has enough cores.")
    hit_rate, mean_isl = telemetry["prefix_hit_rate"], tally.input_tokens / max(1, tally.completed)
    # A preempted request finds its own prompt again, and a custom client's prompts are not known.
    if not hit_rate or not mean_isl or load.turns > 1 or telemetry["preemptions"] or load.client == "custom":
        return None
    expected = (load.shared_prefix + template_tokens + 3) / mean_isl
    if load.client != "builtin":  # An external client's warm-up may repeat one prompt, which the counters include.
        expected += (load.warmup + 2) / (tally.completed + load.warmup + 1)
    if hit_rate <= expected + _HIT_RATE_MARGIN:
        return None
    shared = min(expected, 1)
    headline = f"The prefix cache hit {hit_rate:.0%} of the input tokens, where the prompts share {shared:.0%}."
    return Fault("cache_hits", headline)


def check_kv_transfer(telemetry: Metrics, load: LoadPlan) -> Fault | None:
    """Check that the decode workers got their KV caches from prefill, and did not compute the prompts."""
    share, allowed = telemetry["decode_prefill_share"] or 0, load.tolerance.decode_prefill
    if share <= allowed:
        return None
    failures = telemetry["kv_transfer_failures"]
    failed = f" {failures:.0f} KV transfers failed." if failures else ""
    problem = f"The decode workers computed {share:.0%} of the prompts' tokens themselves, and {allowed:.0%} is allowed"
    return Fault("kv_transfer", f"{problem}: this is not a disaggregated result.{failed}")
