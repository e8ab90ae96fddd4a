"""Read other clients' own files as our per-request records."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.metrics import grouping
from slurm_bench.metrics.records import impossibility, record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client.events import count_of

Requests = Iterator[tuple[dict[str, Any], list[float]]]
"""Each record, with the gaps between its chunks in seconds."""
Span = tuple[float, float]
"""When the client ran."""


def _lines(path: Path) -> Iterator[Any]:
    with open(path, encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())


def _aiperf(folder: Path, ran: Span) -> Requests:
    for line in _lines(folder / "profile_export.jsonl"):
        about = line["metadata"]
        if about.get("benchmark_phase") == "warmup" or about.get("was_cancelled"):
            continue
        value = {name: metric["value"] for name, metric in (line.get("metrics") or {}).items()}
        start, error = about["request_start_ns"] / 1e9, line.get("error")
        ttft, gaps = value.get("time_to_first_token"), value.get("inter_chunk_latency") or []
        yield (
            record(
                start,
                None if ttft is None else ttft / 1000,
                value["request_latency"] / 1000
                if "request_latency" in value
                else about["request_end_ns"] / 1e9 - start,
                count_of(value, "usage_prompt_tokens"),
                count_of(value, "usage_completion_tokens"),
                error=error and str(error.get("message"))[:200],
                chunks=len(gaps) + 1,
            ),
            [gap / 1000 for gap in gaps],
        )


def _aiperf_verdict(folder: Path, tally: Tally) -> None:
    """What only its summary tells: the requests that it dropped, and whether it accepts the run."""
    summary = files.read_json(folder / "profile_export_aiperf.json") or {}
    if dropped := int((summary.get("skipped_context_overflow_count") or {}).get("avg") or 0):
        tally.failed += dropped
        tally.errors["the prompt overflowed the context, and aiperf dropped the request"] += dropped
    about = summary.get("metadata") or {}
    if about.get("submission_valid") is not False:
        return
    reasons = about.get("submission_invalid_reasons") or ["no reason given"]
    verdict = f"aiperf does not accept this run for its scenario: {', '.join(reasons)}."
    if reasons == ["unsafe_override"]:  # The user asked for that.
        tally.notes.append(verdict)
    else:
        tally.objection = verdict


def _detailed(path: Path, ran: Span) -> Requests:
    """vLLM's and SGLang's benchmarks write the same lists. Only vLLM's says when each request started."""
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
            count_of(counts, "input_lens"),
            count_of(counts, "output_lens"),
            error=error.splitlines()[-1][:200] if error else None,
            chunks=len(gaps) + 1,
        )
        yield {**line, "window": None if starts else (began, began + result["duration"])}, gaps


def _time_of(line: dict[str, Any], name: str) -> float:
    if name not in line:
        raise ValueError(f"it has no {name}")
    if type(line[name]) not in (int, float):
        raise ValueError(f"{name} is {json.dumps(line[name])[:40]}, which is not a number")
    return float(line[name])


def _custom(folder: Path, ran: Span) -> Requests:
    for line in _lines(folder / "records.jsonl"):
        if not isinstance(line, dict):
            raise ValueError("it is not a JSON object")
        yield (
            record(
                float(line["start"]) if isinstance(line.get("start"), str) else _time_of(line, "start"),
                None if line.get("ttft_ms") is None else _time_of(line, "ttft_ms") / 1000,
                _time_of(line, "e2e_ms") / 1000,
                count_of(line, "input_tokens"),
                count_of(line, "output_tokens"),
                error=str(line["error"])[:200] if line.get("error") else None,
            ),
            [],
        )


READERS: dict[str, Callable[[Path, Span], Requests]] = {
    "aiperf": _aiperf,
    "vllm-bench": lambda folder, ran: _detailed(folder / "vllm-bench.json", ran),
    "vllm-rs": lambda folder, ran: _detailed(folder / "vllm-bench.json", ran),
    "sglang-bench": lambda folder, ran: _detailed(folder / "sglang-bench.jsonl", ran),
    "custom": _custom,
}


class Unreadable(Exception):
    pass


def _numbered(requests: Requests) -> Iterator[tuple[int, dict[str, Any], list[float]]]:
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
    """The client drew the length itself, so any within the range is what was asked."""
    return min(max(counted or 0, int(length * range_ratio), 1), length)


def read(folder: Path, load: LoadPlan, template_tokens: float, repeat: int, records: Path, ran: Span) -> Tally:
    """Tally the client's requests, and append them to `records`."""
    tally = Tally(load.goodput, slack=template_tokens + 2)
    with open(records, "a", encoding="utf-8") as file:
        for number, line, gaps in _numbered(READERS[load.client](folder, ran)):
            if wrong := impossibility(line, gaps, *ran):
                tally.objection = tally.objection or f"Record {number} of the client cannot be true: {wrong}."
                continue
            window = line.pop("window", None)
            if load.sets_lengths and load.isl and load.osl:
                line["asked_input"] = _within_range(line["input_tokens"], load.isl, load.range_ratio)
                line["asked_output"] = _within_range(line["output_tokens"], load.osl, load.range_ratio)
            tally.add(line, grouping.of_gaps(line["output_tokens"] or 0, gaps))
            file.write(json.dumps({**line, "repeat": repeat, **({"start": None} if window else {})}) + "\n")
            if window:
                (tally.start, tally.end), tally.has_starts = window, False
    if load.client == "aiperf":
        _aiperf_verdict(folder, tally)
    return tally
