"""Read InferenceX's master files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.interop import draft as shared
from slurm_bench.interop import inferencex_models, offloading, srt
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.srt import expand as srt_expand
from slurm_bench.interop.srt.load import concurrencies as srt_concurrencies
from slurm_bench.spec import merge, yamlio
from slurm_bench.spec.values import json_value
from slurm_bench.stack.base import version_key
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.routers import ROUTERS
from slurm_bench.stack.transfers import TRANSFERS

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
_WORKER = ("num-worker", "tp", "ep", "pp", "dp-attn", "dcp-size", "pcp-size", "additional-settings")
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
_MOST_MEMORY_MIB = 2_861_022
"""What InferenceX counts of a node's, at most."""
_UNKNOWN_MEMORY_MIB = 2**19
_RECIPE_FOLDERS = ("", "benchmarks/multi_node/srt-slurm-recipes", "benchmarks/single_node/srt-slurm-recipes")


@dataclass(frozen=True)
class Sources:
    models: dict[str, Any]
    atom_models: dict[str, Any]
    runners: dict[str, Any]
    roots: list[Path]

    @classmethod
    def read(cls, master: Path, models: Path | None, roots: list[Path], notes: list[str]) -> Sources:
        """ATOM's models file is beside the others', and runners.yaml beside the master file."""

        def mapping(path: Path | None, needed: bool = False) -> dict[str, Any]:
            data = yamlio.read(path, repeated_keys=notes)[0] if path and (needed or path.is_file()) else {}
            if needed and not isinstance(data, dict):
                raise InputError(f"{path}: expected a mapping from each model's name to its flags.")
            return data if isinstance(data, dict) else {}

        flags = mapping(models, needed=bool(models))
        of_atom = mapping(models and models.with_name("models_atom.yaml")) or flags
        return cls(flags, of_atom, mapping(master.with_name("runners.yaml")).get("hardware") or {}, roots)


def is_master(data: Any) -> bool:
    return isinstance(data, dict) and any(
        isinstance(e, dict) and e.keys() & {"scenarios", "seq-len-configs"} for e in data.values()
    )


def rows(entry: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each row of each search space, with its scenario's kind and settings."""
    scenarios = entry.get("scenarios") or {"fixed-seq-len": entry.get("seq-len-configs") or []}
    for kind, listed in scenarios.items():
        for scenario in listed or ():
            for row in scenario["search-space"]:
                yield kind, scenario, row


def concurrencies(row: dict[str, Any]) -> list[int]:
    if row.get("conc-list"):
        return [int(level) for level in row["conc-list"]]
    levels, end = [int(row["conc-start"])], int(row["conc-end"])
    if not 0 < levels[0] <= end:
        raise Unsupported(f"conc-start {levels[0]} and conc-end {end} are not a range")
    while levels[-1] < end:
        levels.append(min(2 * levels[-1], end))
    return levels


def _layout(given: dict[str, Any], engine: str, draft: Draft) -> dict[str, Any]:
    count, tp, ep, pp = (int(given.get(name) or 1) for name in ("num-worker", "tp", "ep", "pp"))
    if (pcp := int(given.get("pcp-size") or 1)) > 1 and engine != "sglang":
        raise Unsupported("vLLM's prefill context parallelism (pcp-size) adds GPUs that a layout cannot express")
    tp, dp = tp * pcp, 1  # SGLang divides its tp among the context-parallel ranks.
    if ep > tp > 1 and count * tp == ep:
        draft.note(f"{count} workers of tp {tp} share their experts (ep {ep}), so they are one worker with dp {count}.")
        count, dp = 1, count
    elif ep > tp:  # Such entries give the tp of one DP rank.
        dp = ep // tp
    elif given.get("dp-attn"):
        tp, dp = 1, tp
    if engine in ("vllm", "atom") and 1 < ep < tp * dp:
        draft.note(f"ep {ep} became {tp * dp}: {engine} spreads experts over all of a worker's GPUs.")
        ep = tp * dp
    return shared.layout(count, tp, dp, pp, ep)


def _settings(row: dict[str, Any]) -> dict[str, str]:
    pairs = (
        pair
        for part in (row, row.get("prefill"), row.get("decode"))
        for pair in (part or {}).get("additional-settings") or ()
    )
    return dict(str(pair).partition("=")[::2] for pair in pairs)


def _router(
    given: dict[str, Any], engine: str, transfer: str | None, roles: dict[str, Any], draft: Draft
) -> dict[str, Any] | None:
    router = shared.router_for(engine, given.get("name"), roles, draft)
    if not router or not shared.router_kind(given.get("name"), draft):
        return router
    version = str(given.get("version") or "")
    if router["kind"] == "dynamo":
        return {**router, "version": shared.dynamo_release(version, draft) if version else None}
    if router["kind"] == "atomesh":  # It is the image's.
        return {**router, "policy": "random"}
    if (
        not version[:1].isdigit()
        or "." not in version
        or (transfer == "mori" and engine == "vllm" and version_key(version) < (0, 1, 15))
    ):
        draft.note(
            f"{router['kind']} {version} is not a release that can front this, "
            f"so {ROUTERS[router['kind']].version} is pinned."
        )
        version = ROUTERS[router["kind"]].version
    policy = "consistent_hash" if router["kind"] == "vllm-router" else "random"
    draft.note(f"The router's policy lives in a shell script. It is set to {policy} here.")
    return {**router, "version": version, "policy": policy}


def _flags_of(entry: dict[str, Any], row: dict[str, Any], agentic: bool, sources: Sources) -> dict[str, Any] | None:
    """Such a file serves one engine's multi-node script for AMD."""
    engine = shared.engine_of(entry["framework"])
    if "prefill" not in row or HARDWARE[shared.hardware_of(entry["runner"])].vendor != "amd":
        return None
    flags = inferencex_models.find(sources.atom_models if engine == "atom" else sources.models, entry["model"], agentic)
    return flags if flags and inferencex_models.engine_of(flags) == engine else None


def _context_parallel(given: dict[str, Any], role: str, engine: str, draft: Draft) -> dict[str, Any]:
    args = {}
    if int(given.get("dcp-size") or 1) > 1:
        args["dcp-size" if engine == "sglang" else "decode-context-parallel-size"] = given["dcp-size"]
    if int(given.get("pcp-size") or 1) > 1:
        args["attn-cp-size"] = given["pcp-size"]
        draft.note(f"{role}: pcp-size became part of tp, and a flag. The flags that turn it on live elsewhere.")
    return args


def _note_gaps(row: dict[str, Any], flags: dict[str, Any] | None, draft: Draft) -> None:
    if flags:
        draft.note(
            "Variables that live only in InferenceX's shell scripts (env.sh) are not carried over, but for MoRI's."
        )
    else:
        draft.note(
            "The engine's flags live in a shell script or a recipe that was not given (see --models and --root). "
            "Add them to args."
        )
    if row.get("spec-decoding", "none") != "none" and not (flags and flags.get("mtp_flags")):
        draft.note(
            f"spec-decoding {row['spec-decoding']} is NOT turned on: its flags live outside this file. "
            "Add them before you measure."
        )
    read = ("PREFILL_NODES", "DECODE_NODES", "PREFILL_IMAGE", "DECODE_IMAGE", *(["DECODE_MTP_SIZE"] if flags else ()))
    draft.leftovers("The setting ", _settings(row), read)


def _transfer(entry: dict[str, Any], row: dict[str, Any], draft: Draft) -> str | None:
    named = str(row.get("kv-p2p-transfer") or entry.get("kv-p2p-transfer") or "")
    transfer = next((kind for kind in TRANSFERS if kind in named), None)
    if not transfer:
        draft.note(f"kv-p2p-transfer is {named or 'not given'}, so the default of the engine and hardware is used.")
    return transfer


def _offloading(
    entry: dict[str, Any], row: dict[str, Any], share: float, workers: dict[str, Any], sources: Sources, draft: Draft
) -> dict[str, Any]:
    """`share` is of the memory that falls to the worker's GPUs."""
    backend = str((row.get("kv-offload-backend") or {}).get("name"))
    per_node = HARDWARE[shared.hardware_of(entry["runner"])].gpus_per_node
    gpus = min(shared.gpus_of({"workers": {**workers, "count": 1}}), per_node)
    memory_mib = json_value(sources.runners.get(entry["runner"], {}).get("available-cpu-dram-mib"))
    size_gb = int(min(memory_mib or _UNKNOWN_MEMORY_MIB, _MOST_MEMORY_MIB) * 2**20 * share * gpus / per_node / 1e9)
    sized = "from runners.yaml" if memory_mib else "for a node of 512 GiB"
    sized = "by SGLang's default" if backend == "hicache" else sized
    draft.note(f"The {backend} cache is on, and sized {sized}. The source's script sizes and tunes it for each model.")
    return offloading.by_name(backend, shared.engine_of(entry["framework"]), size_gb, gpus)


def _deployment(
    entry: dict[str, Any], row: dict[str, Any], scenario: dict[str, Any], sources: Sources, draft: Draft
) -> dict[str, Any]:
    engine, extra, agentic = shared.engine_of(entry["framework"]), _settings(row), "isl" not in scenario
    split = "decode" in row and row["decode"].get("num-worker", 1) != 0
    parts = {"prefill": row["prefill"], "decode": row["decode"]} if split else {"workers": row.get("prefill", row)}
    front = row.get("router") or entry.get("router") or ({"name": "dynamo"} if "dynamo" in entry["framework"] else {})
    flags = _flags_of(entry, row, agentic, sources)
    mtp = int(extra.get("DECODE_MTP_SIZE", row.get("spec-decoding", "none") != "none"))
    roles = {}
    for role, given in parts.items():
        if given is not row:
            draft.leftovers(f"{role}.", given, _WORKER)
        workers = _layout(given, engine, draft)
        args, env = inferencex_models.settings(flags, role, workers, mtp, max(concurrencies(row)), agentic, draft)
        args |= _context_parallel(given, role, engine, draft)
        kept = shared.own_args(args, engine, shared.router_kind(front.get("name"), draft), workers, draft)
        roles[role] = {**workers, "args": kept, "env": env, "image": extra.get(f"{role.upper()}_IMAGE")}
    _note_gaps(row, flags, draft)
    transfer = _transfer(entry, row, draft) if split else None
    made = {
        "engine": {"kind": engine},
        **roles,
        "transfer": transfer,
        "router": _router(front, engine, transfer, roles, draft),
    }
    if row.get("kv-offloading", "none") == "none":
        return made
    first = next(iter(roles))  # Only prefill offloads.
    cache = _offloading(entry, row, float(scenario.get("dram-utilization") or 0.8), roles[first], sources, draft)
    cache[first] = {part: cache["engine"].pop(part, {}) for part in ("args", "env")}
    return dict(merge.merge(made, cache, free=True))


def _find(name: str, roots: list[Path]) -> Path | None:
    """Only under a root."""
    for root in roots:
        homes = (base / folder for base in (root, root / "inferencex-e2e") for folder in _RECIPE_FOLDERS)
        for path in (home / part for home in homes for part in (name, name.removeprefix("recipes/"))):
            if path.is_file() and path.resolve().is_relative_to(root.resolve()):
                return path
    return None


def _selected(path: Path, selector: str) -> list[dict[str, Any]]:
    document = srt_expand.read(path, [])
    document = document.get("base", document) if selector == "base" else document
    return [config for key, _, config in srt_expand.expand(document) if selector in ("", key, key.partition("[")[0])]


def _label(deployment: dict[str, Any]) -> str:
    def part(role: dict[str, Any]) -> str:
        kind = ("d" if role.get("dp") else "t") + ("ep" if role.get("ep") else "p")
        return f"{kind}{role.get('tp', 1) * role.get('dp', 1)}" + (f"pp{role['pp']}" if role.get("pp") else "")

    if "workers" in deployment:
        count = deployment["workers"].get("count")
        return (f"{count}x" if count else "") + part(deployment["workers"])
    prefill, decode = deployment["prefill"], deployment["decode"]
    return f"{prefill.get('count', 1)}p{decode.get('count', 1)}d-{part(prefill)}-{part(decode)}"


def _from_recipes(
    reference: str, roots: list[Path], levels: list[int], gpus: int, draft: Draft
) -> list[tuple[dict[str, Any], list[int]]]:
    name, _, selector = reference.partition(":")
    path = _find(name, roots)
    configs = _selected(path, selector) if path else []
    if not (path and configs):
        draft.note(f"{reference} was not found under --root.")
        return []
    found = []
    for config in configs:
        made = srt.servers(config, srt.checkouts_of(path, roots), draft)
        own = [level for level in srt_concurrencies(config.get("benchmark") or {}) if level in levels]
        used = shared.gpus_of(made["deployment"])
        if len(configs) == 1:
            if used != gpus:
                draft.note(f"{reference} uses {used} GPUs where the master file says {gpus}. The recipe is followed.")
            return [(made, levels)]
        if own and used == gpus:  # One file with a variant for each concurrency.
            found.append((made, own))
    if {level for _, own in found for level in own} != set(levels):
        draft.note(
            f"{reference} does not have one variant for each concurrency of {levels} on {gpus} GPUs, so it is not used."
        )
        return []
    return found


def _short(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else f"{tokens}t"


def variants(
    entry: dict[str, Any], kind: str, scenario: dict[str, Any], row: dict[str, Any], sources: Sources, draft: Draft
) -> Iterator[tuple[str, dict[str, Any]]]:
    draft.leftovers("", entry, _ENTRY)
    draft.leftovers(f"{kind}.", scenario, ("isl", "osl", "duration", "dram-utilization", "search-space"))
    draft.leftovers("", {key: value for key, value in row.items() if value != "none"}, _ROW + _WORKER)
    agentic, levels = "isl" not in scenario, concurrencies(row)
    if agentic and "agentic" not in kind:
        raise Unsupported(f"the scenario {kind} is not known")
    # Its workflows draw lengths from 0.8 of the whole up, and warm up with two requests a stream.
    fixed = {
        "isl": scenario.get("isl"),
        "osl": scenario.get("osl"),
        "range_ratio": 0.8,
        "warmup": "${{ 2 * concurrency }}",
    }
    load = shared.agentx(scenario.get("duration"), draft) if agentic else fixed
    reference = row.get("srt-recipe") or _settings(row).get("CONFIG_FILE")
    made = []
    if reference and sources.roots:
        gpus = shared.gpus_of(_deployment(entry, row, scenario, sources, Draft("")))
        made = _from_recipes(reference, sources.roots, levels, gpus, draft)
    if made:
        draft.leftovers("The setting ", _settings(row), ("CONFIG_FILE",))
        draft.notes = {note: None for note in draft.notes if "is an alias" not in note and "names no image" not in note}
    elif row.get("srt-recipe"):
        draft.note(f"srt-recipe {reference} is not read without --root.")
    for variant, own in made or [({"deployment": _deployment(entry, row, scenario, sources, draft)}, levels)]:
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
