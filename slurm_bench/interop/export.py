"""Export a point as a recipe, and a result as a record in InferenceX's format."""

from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.plan.points import as_recipe
from slurm_bench.plan.processes.placement import first_worker_node
from slurm_bench.results.result import Result
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.deployment import Disaggregated, Workers
from slurm_bench.spec.routers import Dynamo
from slurm_bench.stack.base import AnyDeployment, Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.routers.dynamo import PACKAGE

_STATISTICS = {"mean": "mean", "p50": "median", "std": "std", "p90": "p90", "p99": "p99"}
"""InferenceX's name for each statistic. `_LATENCIES` has its name for each latency."""
_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}


def recipe(run: RunDirectory, pattern: str) -> Benchmark:
    """Return a recipe that reproduces the point that matches `pattern`, using the run's copy of its data set."""
    point = run.planned(run.find_point(pattern))
    bench = as_recipe(point, run.manifest.benchmark)
    load = point.load
    if not (digest := load.data_set_sha256):
        return bench
    copy = str(run.paths.data_set(digest))
    return bench.with_({"load.trace": copy, "load.time_unit": "ms"} if load.trace else {"load.prompts": copy})


def _layout(workers: Workers, prefix: str = "") -> dict[str, Any]:
    """Return InferenceX's fields for one role's parallelism. Only multi-node records have a `prefix`."""
    # InferenceX's tp is all the GPUs of a pipeline stage, with DP attention or without.
    layout = {
        "tp": workers.tp * workers.dp,
        "pp": workers.pp,
        "dcp_size": 1,
        "pcp_size": 1,
        "ep": workers.ep,
        "dp_attention": "true" if workers.dp > 1 else "false",
    }
    if prefix:
        layout["num_workers"] = workers.count
    return {prefix + name: value for name, value in layout.items()}


def _framework(deployment: AnyDeployment) -> str:
    engine = deployment.engine.kind.replace("trtllm", "trt")
    if isinstance(deployment.router, Dynamo):
        return f"dynamo-{engine}"
    return f"{engine}-disagg" if isinstance(deployment, Disaggregated) else engine


def _worker_nodes(result: Result, job: str, deployment: AnyDeployment) -> int:
    return result.directory.jobs[job].record.nodes - first_worker_node(deployment)


def inferencex(result: Result) -> dict[str, Any]:
    """Return a result with the fields of InferenceX's process_result.py. Raises `InputError` if it used no GPU."""
    point = result.directory.planned(result.id)
    deployment, gpus = point.deployment, result.gpus
    if not gpus:
        raise InputError(f"{result.id} ran on no GPU, and InferenceX's metrics are all per GPU.")
    decode_role = Role(deployment, list(deployment.roles)[-1], HARDWARE["cpu"])
    record: dict[str, Any] = {
        "hw": deployment.hardware,
        "conc": result.concurrency,
        "image": decode_role.image,
        "model": deployment.model,
        "infmax_model_prefix": deployment.model_prefix,
        "framework": _framework(deployment),
        "precision": deployment.precision,
        "spec_decoding": "mtp" if ENGINES[deployment.engine.kind].draft_tokens(decode_role.args) else "none",
        "disagg": isinstance(deployment, Disaggregated),
        "recipe_fingerprint": point.deployment_digest,
        "isl": result.isl,
        "osl": result.osl,
        "simulated": result.simulated,
        **({"fakes": result.fakes} if result.fakes else {}),
    }
    if router := deployment.router:
        name, package = ("dynamo-router", PACKAGE) if isinstance(router, Dynamo) else (router.kind, router.kind)
        record["router"] = {"name": name, "version": result.provenance.get("tools", {}).get(package) or router.version}
    if isinstance(deployment, Disaggregated):
        prefill, decode = point.gpus["prefill"], point.gpus["decode"]
        record |= {"kv_p2p_transfer": deployment.transfer and deployment.transfer.kind, "is_multinode": True}
        record |= _layout(deployment.prefill, "prefill_") | _layout(deployment.decode, "decode_")
    elif deployment.workers.count > 1 or (result.job and _worker_nodes(result, result.job, deployment) > 1):
        # InferenceX records several aggregated workers as prefill workers, with no decode side.
        prefill, decode = gpus, 0
        record |= {"is_multinode": True, **_layout(deployment.workers, "prefill_"), **_layout(Workers(), "decode_")}
        record |= {"decode_tp": 0, "decode_ep": 0, "decode_num_workers": 0}
    else:
        prefill = decode = gpus
        record |= {"is_multinode": False, **_layout(deployment.workers)}
    if record["is_multinode"]:
        record |= {"num_prefill_gpu": prefill, "num_decode_gpu": decode}
    record |= {
        "tput_per_gpu": result["total_tokens_per_s"] / gpus,
        "output_tput_per_gpu": result["output_tokens_per_s"] / (decode or gpus),
        "input_tput_per_gpu": result["input_tokens_per_s"] / prefill,
    }
    for ours, theirs in _STATISTICS.items():
        for latency, name in _LATENCIES.items():
            if (value := result[f"{latency}_{ours}_ms"]) is not None:
                record[f"{theirs}_{name}"] = value / 1000
                if latency == "tpot" and value:
                    record[f"{theirs}_intvty"] = 1000 / value
    return record
