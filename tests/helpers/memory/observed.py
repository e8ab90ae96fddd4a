"""What real engines logged of their memory, and what `fit` says for the same settings.

The rows of observed.csv are facts from llm-d-planner and InferenceX (both Apache-2.0), and from the issues that
`source` names. `use` says what a row can judge. models.json has the figures of each model's config.json, and says which
of them were only recalled.
"""

import csv
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import slurm_bench as sb

MODELS = json.loads(Path(__file__).with_name("models.json").read_text())
ROWS = list(csv.DictReader(Path(__file__).with_name("observed.csv").read_text().splitlines()))
_DATED_VERSIONS = {"vllm": "0.10.0", "sglang": "0.4.9"}
"""The releases that stand for a row whose version is only a month of 2025."""


def write_model(folder, config, size=None):
    """A model's folder without weights: its config.json, and an index that gives their size."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if size:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": size}}))
    return str(folder.resolve())


def is_held_out(row):
    """About a third of the models, set aside by their names' hashes before any error was looked at."""
    return hashlib.sha256(row["model"].encode()).digest()[0] % 3 == 0


def _args(row):
    is_vllm = row["engine"] == "vllm"
    slots = re.search(r"(\d+) state slots", row["note"])
    args = {
        "gpu-memory-utilization" if is_vllm else "mem-fraction-static": row["memory_share"],
        "max-model-len" if is_vllm else "context-length": row["max_model_len"],
        "kv-cache-dtype": "fp8" if row["kv_dtype"] == "fp8" else "",
        "quantization" if row["load_as"] == "fp8" else "dtype": row["load_as"],
        "max-mamba-cache-size": slots and slots[1],
        "disable-radix-cache": bool(slots),
    }
    if row["speculation"]:
        vllm = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
        args |= vllm if is_vllm else {"speculative-algorithm": "EAGLE"}
    return {flag: value for flag, value in args.items() if value}


def predict(row, folder):
    """What `Cluster.fit` says of a row, from a folder that holds the model's config.json."""
    model = MODELS[row["model"]]
    version = _DATED_VERSIONS[row["engine"]] if "2025" in row["version"] else row["version"] or None
    deployment = {
        "model": write_model(folder / row["model"], model["config"], model["checkpoint_bytes"]),
        "hardware": row["hardware"] if row["gpu_memory_gib"] else "h200",
        "engine": {"kind": row["engine"], "version": version, "args": _args(row)},
        "workers": {size: int(row[size]) for size in ("tp", "dp", "ep", "pp")},
    }
    load = {"isl": 128, "osl": 128, "concurrency": 1}
    return sb.Cluster().fit(sb.Benchmark.parse({"name": "row", "deployment": deployment, "load": load})).roles[0]


class Judged(NamedTuple):
    """A row, and the relative errors that it can judge. A figure that `fit` does not give has an error of -100%."""

    row: dict
    fit: sb.RoleFit
    weights_error: float | None
    tokens_error: float | None

    @property
    def has_known_size(self):
        return bool(MODELS[self.row["model"]]["checkpoint_bytes"])

    @property
    def is_false_refusal(self):
        """Stricter than `submit`, which refuses only a part of the roles of which `fit` says that they do not fit."""
        return self.fit.fits is False and float(self.row["kv_pool_gib"] or 0) > 0


def judge(row, folder):
    fit, uses = predict(row, folder), row["use"].split(",")

    def error(predicted, column, use):
        is_judged = row[column] and (use in uses or uses == ["all"])
        return (predicted or 0) / float(row[column]) - 1 if is_judged else None

    weights = error(fit.weights_gib_per_gpu, "weights_gib_per_gpu", "weights")
    return Judged(row, fit, weights, error(fit.kv_tokens, "kv_tokens", "all"))


def share_within(errors, limit):
    return sum(abs(error) <= limit for error in errors) / len(errors)


def weights_errors(judged, has_known_size=True):
    return [j.weights_error for j in judged if j.weights_error is not None and j.has_known_size == has_known_size]


def tokens_errors(judged):
    return [j.tokens_error for j in judged if j.tokens_error is not None]


def missed_targets(judged):
    targets = {
        "weights within 2% on 85%": share_within(weights_errors(judged), 0.02) >= 0.85,
        "KV tokens within 5% on 80%": share_within(tokens_errors(judged), 0.05) >= 0.8,
        "KV tokens within 10% on 90%": share_within(tokens_errors(judged), 0.1) >= 0.9,
        "no false refusal": not any(j.is_false_refusal for j in judged),
    }
    return [target for target, is_met in targets.items() if not is_met]
