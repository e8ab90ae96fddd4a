"""Convert the output files of other benchmark clients into our per-request records, and tally them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.metrics import grouping
from slurm_bench.metrics.records import find_impossibility, record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client.events import read_count

Requests = Iterator[tuple[dict[str, Any], list[float]]]
"""The record of each request, with the gaps between its chunks in seconds."""
Span = tuple[float, float]
"""The start and end of the client's run, in seconds since the epoch."""


def _read_jsonl(path: Path) -> Iterator[Any]:
    with open(path, encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())


def _read_aiperf(folder: Path, ran: Span) -> Requests:
    for line in _read_jsonl(folder / "profile_export.jsonl"):
        meta = line["metadata"]
        if meta.get("benchmark_phase") == "warmup" or meta.get("was_cancelled"):
            continue
        values = {name: metric["value"] for name, metric in (line.get("metrics") or {}).items()}
        start, error = meta["request_start_ns"] / 1e9, line.get("error")
        ttft, gaps = values.get("time_to_first_token"), values.get("inter_chunk_latency") or []
        request = record(
            start,
            None if ttft is None else ttft / 1000,
            values["request_latency"] / 1000 if "request_latency" in values else meta["request_end_ns"] / 1e9 - start,
            read_count(values, "usage_prompt_tokens"),
            read_count(values, "usage_completion_tokens"),
            error=error and str(error.get("message"))[:200],
            chunks=len(gaps) + 1,
        )
        yield request, [gap / 1000 for gap in gaps]


def _add_aiperf_summary(folder: Path, tally: Tally) -> None:
    """Add to the tally what only aiperf's summary reports: dropped requests, and whether it accepts the run."""
    summary = files.read_json(folder / "profile_export_aiperf.json") or {}
    if dropped := int((summary.get("skipped_context_overflow_count") or {}).get("avg") or 0):
        tally.failed += dropped
        tally.errors["the prompt overflowed the context, and aiperf dropped the request"] += dropped
    meta = summary.get("metadata") or {}
    if meta.get("submission_valid") is not False:
        return
    reasons = meta.get("submission_invalid_reasons") or ["no reason given"]
    verdict = f"aiperf does not accept this run for its scenario: {', '.join(reasons)}."
    if reasons == ["unsafe_override"]:  # The user asked for that.
        tally.notes.append(verdict)
    else:
        tally.objection = verdict


def _read_bench_result(path: Path, ran: Span) -> Requests:
    """Read the detailed result of vLLM's or SGLang's benchmark, which write the same lists.

    Only vLLM's has start times. Without them, each record gets a `window`, the start and end of the whole load.
    """
    result = json.loads(path.read_text(encoding="utf-8").strip().splitlines()[-1])
    if not 0 < result["duration"] < math.inf:
        raise ValueError(f"its duration is {result['duration']}")
    written = min(max(path.stat().st_mtime, ran[0] + result["duration"]), ran[1])  # The file server has its own clock.
    began = written - result["duration"]
    starts = result.get("start_times")
    first = min(filter(None, starts or ()), default=0)
    for n, gaps in enumerate(result["itls"]):
        ttft, error = result["ttfts"][n], (result["errors"][n] or "").strip()
        counts = {name: result[name][n] for name in ("input_lens", "output_lens")}
        line = record(
            began + (starts[n] - first if starts and starts[n] else 0),
            ttft or None,
            ttft + sum(gaps),
            read_count(counts, "input_lens"),
            read_count(counts, "output_lens"),
            error=error.splitlines()[-1][:200] if error else None,
            chunks=len(gaps) + 1,
        )
        yield {**line, "window": None if starts else (began, began + result["duration"])}, gaps


def _read_time(line: dict[str, Any], name: str) -> float:
    """Return a numeric field of a custom client's record. Raise `ValueError` if it is missing or is not a number."""
    if name not in line:
        raise ValueError(f"it has no {name}")
    if type(line[name]) not in (int, float):
        raise ValueError(f"{name} is {json.dumps(line[name])[:40]}, which is not a number")
    return float(line[name])


def _read_custom(folder: Path, ran: Span) -> Requests:
    for line in _read_jsonl(folder / "records.jsonl"):
        if not isinstance(line, dict):
            raise ValueError("it is not a JSON object")
        request = record(
            float(line["start"]) if isinstance(line.get("start"), str) else _read_time(line, "start"),
            None if line.get("ttft_ms") is None else _read_time(line, "ttft_ms") / 1000,
            _read_time(line, "e2e_ms") / 1000,
            read_count(line, "input_tokens"),
            read_count(line, "output_tokens"),
            error=str(line["error"])[:200] if line.get("error") else None,
        )
        yield request, []


READERS: dict[str, Callable[[Path, Span], Requests]] = {
    "aiperf": _read_aiperf,
    "vllm-bench": lambda folder, ran: _read_bench_result(folder / "vllm-bench.json", ran),
    "vllm-rs": lambda folder, ran: _read_bench_result(folder / "vllm-bench.json", ran),
    "sglang-bench": lambda folder, ran: _read_bench_result(folder / "sglang-bench.jsonl", ran),
    "custom": _read_custom,
}


class Unreadable(Exception):
    """A client's output is missing or malformed."""


def _numbered(requests: Requests) -> Iterator[tuple[int, dict[str, Any], list[float]]]:
    """Number the records from 1, and turn any error in reading one into an `Unreadable` that names it."""
    number = 0
    try:
        for number, (line, gaps) in enumerate(requests, 1):
            yield number, line, gaps
    except FileNotFoundError as error:
        raise Unreadable(f"it wrote no {Path(error.filename).name}") from None
    except ValueError as error:
        raise Unreadable(f"record {number + 1}: {error}") from None
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Unreadable(f"record {number + 1}: {type(error).__name__}: {error}") from None


def _within_range(counted: int | None, length: int, range_ratio: float) -> int:
    """Return a counted length clamped to the load's range. The client draws lengths, so any in the range is right."""
    return min(max(counted or 0, int(length * range_ratio), 1), length)


def read_client_output(
    folder: Path, load: LoadPlan, template_tokens: float, repeat: int, records: Path, ran: Span
) -> Tally:
    """Tally the requests in the client's output `folder`, and append them to the file `records`.

    `template_tokens` is the number of input tokens that the server's chat template adds. Raise `Unreadable` if the
    output is missing or malformed.
    """
    tally = Tally(load.goodput, slack=template_tokens + 2)
    with open(records, "a", encoding="utf-8") as file:
        for number, line, gaps in _numbered(READERS[load.client](folder, ran)):
            if problem := find_impossibility(line, gaps, *ran):
                tally.objection = tally.objection or f"Record {number} of the client cannot be true: {problem}."
                continue
            window = line.pop("window", None)
            if load.sets_lengths and load.isl and load.osl:
                line["asked_input"] = _within_range(line["input_tokens"], load.isl, load.range_ratio)
                line["asked_output"] = _within_range(line["output_tokens"], load.osl, load.range_ratio)
            tally.add(line, grouping.timing_from_gaps(line["output_tokens"] or 0, gaps))
            file.write(json.dumps({**line, "repeat": repeat, **({"start": None} if window else {})}) + "\n")
            if window:
                (tally.start, tally.end), tally.has_starts = window, False
    if load.client == "aiperf":
        _add_aiperf_summary(folder, tally)
    return tally
