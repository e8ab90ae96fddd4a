"""Read InferenceX's master files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from slurm_bench.interop import draft as shared
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.inferencex.deployment import WORKER_KEYS, deployment_of
from slurm_bench.interop.inferencex.master import Sources, concurrencies, settings_of
from slurm_bench.interop.inferencex.recipes import from_recipes

_ENTRY = (
    "image",
    "model",
    "runner",
    "precision",
    "framework",
    "multinode",
    "disagg",
    "scenarios",
    "seq-len-configs",
    "router",
    "kv-p2p-transfer",
    "model-prefix",
)
_ROW = (
    "prefill",
    "decode",
    "conc-list",
    "conc-start",
    "conc-end",
    "spec-decoding",
    "router",
    "kv-p2p-transfer",
    "srt-recipe",
    "kv-offloading",
    "kv-offload-backend",
)


def _label(deployment: dict[str, Any]) -> str:
    def part(role: dict[str, Any]) -> str:
        kind = ("d" if role.get("dp") else "t") + ("ep" if role.get("ep") else "p")
        return f"{kind}{role.get('tp', 1) * role.get('dp', 1)}" + (f"pp{role['pp']}" if role.get("pp") else "")

    if "workers" in deployment:
        count = deployment["workers"].get("count")
        return (f"{count}x" if count else "") + part(deployment["workers"])
    prefill, decode = deployment["prefill"], deployment["decode"]
    return f"{prefill.get('count', 1)}p{decode.get('count', 1)}d-{part(prefill)}-{part(decode)}"


def _short(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else f"{tokens}t"


def variants(
    entry: dict[str, Any], kind: str, scenario: dict[str, Any], row: dict[str, Any], sources: Sources, draft: Draft
) -> Iterator[tuple[str, dict[str, Any]]]:
    draft.leftovers("", entry, _ENTRY)
    draft.leftovers(f"{kind}.", scenario, ("isl", "osl", "duration", "dram-utilization", "search-space"))
    draft.leftovers("", {key: value for key, value in row.items() if value != "none"}, _ROW + WORKER_KEYS)
    agentic, levels = "isl" not in scenario, concurrencies(row)
    if agentic and "agentic" not in kind:
        raise Unsupported(f"the scenario {kind} is not known")
    # Its workflows draw lengths from 0.8 of the whole up, warm up with two requests a stream, and count the drain.
    fixed = {
        "window": "whole",
        "isl": scenario.get("isl"),
        "osl": scenario.get("osl"),
        "range_ratio": 0.8,
        "warmup": "${{ 2 * concurrency }}",
    }
    load = shared.agentx(scenario.get("duration"), draft) if agentic else fixed
    reference = row.get("srt-recipe") or settings_of(row).get("CONFIG_FILE")
    made = []
    if reference and sources.roots:
        gpus = shared.gpus_of(deployment_of(entry, row, scenario, sources, Draft("")))
        made = from_recipes(reference, sources.roots, levels, gpus, draft)
    if made:
        draft.leftovers("The setting ", settings_of(row), ("CONFIG_FILE",))
        draft.notes = {note: None for note in draft.notes if "is an alias" not in note and "names no image" not in note}
    elif row.get("srt-recipe"):
        draft.note(f"srt-recipe {reference} is not read without --root.")
    for variant, own in made or [({"deployment": deployment_of(entry, row, scenario, sources, draft)}, levels)]:
        deployment = variant["deployment"]
        about = {
            "model": entry["model"],
            "hardware": shared.hardware_of(entry["runner"]),
            "precision": entry.get("precision"),
            "model_prefix": entry.get("model-prefix"),
        }
        deployment = {**about, **deployment, **about, "engine": {**deployment["engine"], "image": entry["image"]}}
        lengths = "agentic" if agentic else _short(scenario["isl"]) + _short(scenario["osl"])
        extras = [row.get(key, "none") for key in ("spec-decoding", "kv-offloading")]
        name = "-".join([lengths, _label(deployment), *(str(word) for word in extras if word != "none")])
        yield name, {**variant, "deployment": deployment, "load": {**load, "concurrency": own}}
