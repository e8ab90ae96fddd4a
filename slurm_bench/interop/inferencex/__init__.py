"""Import InferenceX's master files.

A master file has an *entry* for each model, engine and runner. An entry has *scenarios*, such as a pair of sequence
lengths, and each scenario has a search space whose *rows* give a layout and its concurrencies.
"""

from collections.abc import Iterator
from typing import Any

from slurm_bench.interop import translate
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.inferencex.deployment import WORKER_KEYS, read_deployment
from slurm_bench.interop.inferencex.master import Sources, additional_settings, concurrencies, variants_from_srt

_ENTRY_KEYS = (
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
_ROW_KEYS = (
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


def _layout_label(deployment: dict[str, Any]) -> str:
    """Return a short name for a deployment's layout, such as tp8 or 1p2d-tp8-dep8."""

    def role_label(role: dict[str, Any]) -> str:
        kind = ("d" if role.get("dp") else "t") + ("ep" if role.get("ep") else "p")
        return f"{kind}{role.get('tp', 1) * role.get('dp', 1)}" + (f"pp{role['pp']}" if role.get("pp") else "")

    if "workers" in deployment:
        count = deployment["workers"].get("count")
        return (f"{count}x" if count else "") + role_label(deployment["workers"])
    prefill, decode = deployment["prefill"], deployment["decode"]
    return f"{prefill.get('count', 1)}p{decode.get('count', 1)}d-{role_label(prefill)}-{role_label(decode)}"


def _length_label(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else f"{tokens}t"


def variants(
    entry: dict[str, Any], kind: str, scenario: dict[str, Any], row: dict[str, Any], sources: Sources, draft: Draft
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the settings of each variant that one row becomes. `kind` is the kind of its scenario."""
    draft.note_unread("", entry, _ENTRY_KEYS)
    draft.note_unread(f"{kind}.", scenario, ("isl", "osl", "duration", "dram-utilization", "search-space"))
    draft.note_unread("", {key: value for key, value in row.items() if value != "none"}, _ROW_KEYS + WORKER_KEYS)
    agentic, levels = "isl" not in scenario, concurrencies(row)
    if agentic and "agentic" not in kind:
        raise Unsupported(f"the scenario {kind} is not known")
    # InferenceX draws lengths from 80% to 100%, warms up with two requests a stream, and includes the drain.
    fixed_length_load = {
        "window": "whole",
        "isl": scenario.get("isl"),
        "osl": scenario.get("osl"),
        "range_ratio": 0.8,
        "warmup": "${{ 2 * concurrency }}",
    }
    load = translate.agentx_load(scenario.get("duration"), draft) if agentic else fixed_length_load
    reference = row.get("srt-recipe") or additional_settings(row).get("CONFIG_FILE")
    from_srt = []
    if reference and sources.roots:
        gpus = translate.count_gpus(read_deployment(entry, row, scenario, sources, Draft("")))
        from_srt = variants_from_srt(reference, sources.roots, levels, gpus, draft)
    if from_srt:
        draft.note_unread("The setting ", additional_settings(row), ("CONFIG_FILE",))
        draft.notes = {note: None for note in draft.notes if "is an alias" not in note and "names no image" not in note}
    elif row.get("srt-recipe"):
        draft.note(f"srt-recipe {reference} is not read without --root.")
    chosen = from_srt or [({"deployment": read_deployment(entry, row, scenario, sources, draft)}, levels)]
    for variant, variant_levels in chosen:
        # The entry's values override those of an srt-slurm recipe, and are written first.
        from_entry = {
            "model": entry["model"],
            "hardware": translate.hardware_name(entry["runner"]),
            "precision": entry.get("precision"),
            "model_prefix": entry.get("model-prefix"),
        }
        deployment = {**from_entry, **variant["deployment"], **from_entry}
        deployment["engine"] = {**deployment["engine"], "image": entry["image"]}
        lengths = "agentic" if agentic else _length_label(scenario["isl"]) + _length_label(scenario["osl"])
        extras = [row.get(key, "none") for key in ("spec-decoding", "kv-offloading")]
        name = "-".join([lengths, _layout_label(deployment), *(str(word) for word in extras if word != "none")])
        yield name, {**variant, "deployment": deployment, "load": {**load, "concurrency": variant_levels}}
