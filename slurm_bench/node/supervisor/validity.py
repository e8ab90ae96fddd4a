"""Whether a load that ran is a measurement of what was asked."""

from __future__ import annotations

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Figures
from slurm_bench.node.client.figures import Tally
from slurm_bench.node.common.faults import Fault


def judge(tally: Tally, load: LoadPlan, server_input_tokens: float | None = None) -> Fault | None:
    """`server_input_tokens` is the engines' own counter, for a client that reports only its own count."""
    tolerance, sent = load.tolerance, tally.completed + tally.failed
    if not tally.completed or tally.failed > tolerance.failed_requests * sent:
        common = f" Most often: {tally.errors.most_common(1)[0][0]}" if tally.errors else ""
        allowed = f"{tolerance.failed_requests:.0%} may"
        return Fault("request_errors", f"{tally.failed} of {sent} requests failed, and {allowed}.{common}")
    if tally.objection:
        return Fault("client", tally.objection, hint="Read the client's own files, in the attempt's folder.")
    if load.requests and not load.duration and load.sets_lengths and sent < load.requests:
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
            )
    return None


def judge_transfer(figures: Figures, load: LoadPlan) -> Fault | None:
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


def warnings(figures: Figures, load: LoadPlan, template_tokens: float) -> list[str]:
    found = []
    requests, concurrency = figures["requests"] / load.repeats, load.concurrency
    peak = figures["concurrency_peak"] or concurrency
    if not load.rate and peak < concurrency:
        found.append(f"Concurrency {concurrency} was not reached: at most {peak:.0f} requests were in flight.")
    elif (
        not load.rate
        and requests >= 8 * concurrency
        and load.sets_lengths
        and figures["concurrency_mean"] < 0.8 * concurrency
    ):
        found.append(
            f"Concurrency {concurrency} was not held: "
            f"{figures['concurrency_mean']:.1f} requests were in flight on average."
        )
    if (figures["client_cpu_share"] or 0) > 0.85:
        found.append(
            f"The client was the bottleneck: a process of it used {figures['client_cpu_share']:.0%} of a core."
        )
    elif (lag := figures["client_lag_p99_ms"] or 0) > max(20, 0.1 * (figures["ttft_p50_ms"] or 0)):
        found.append(f"The client was the bottleneck: it fell behind by {lag:.0f} ms at p99.")
    if load.rate and peak >= concurrency and (figures["send_lag_max_ms"] or 0) > 20:
        found.append(
            f"Requests waited in the client for one of the {concurrency} streams. That time is in their latency."
        )
    hits, length = figures.get("prefix_hit_rate"), figures["input_tokens"] / max(1, figures["requests"])
    if hits and length and load.turns == 1 and (load.sets_lengths or load.prompts_sha256):
        expected = (load.shared_prefix + template_tokens + 3) / length
        if hits > expected + 0.05:
            found.append(f"The prefix cache hit {hits:.0%} of input tokens, where {min(expected, 1):.0%} was expected.")
    if failures := figures.get("kv_transfer_failures"):
        found.append(f"{failures:.0f} KV transfers failed.")
    if requests < 100:
        found.append("Too few requests for " + ("p90 and p99: under 10." if requests < 10 else "p99: under 100."))
    return found
