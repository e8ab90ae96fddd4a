"""Finished runs whose figures are set by the test, so that the right answer is known and no load is sent."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import slurm_bench as sb
from slurm_bench.contract.manifest import Manifest
from slurm_bench.run.store.writing import new_record, write_submission
from tests.helpers.support import bench

OLD = "vllm/vllm-openai-rocm:nightly-2afa3f7e950264bb179d030c23a1ed1f46558fd9"
NEW = "vllm/vllm-openai-rocm:nightly-36768d1bfd39094681cdbc8cb37d4b31c0729c89"
FIRST_NIGHT = 1_790_000_000
DAY = 86_400


def curve(point, speed=1.0):
    """An engine whose steps take 10 ms, and 1 ms more for each request that a GPU has."""
    gpus, load = sum(point.gpus.values()), point.load
    tpot = (10 + point.concurrency / gpus) / speed
    output = 1000 * point.concurrency / tpot
    total = output * (load.isl + load.osl) / load.osl if load.isl else output
    figures = {"output_tokens_per_s": output, "total_tokens_per_s": total}
    figures |= {f"{name}_per_gpu": value / gpus for name, value in figures.items()}
    for statistic, tail in (("p50", 1), ("mean", 1.05), ("p90", 1.25), ("p99", 2)):
        figures |= {f"tpot_{statistic}_ms": tpot * tail, f"ttft_{statistic}_ms": 20 * tpot * tail**2}
        figures[f"interactivity_{statistic}_tokens_per_s"] = 1000 / (tpot * tail)
    return figures | {"requests": 100, "kv_use_max": min(1, point.concurrency / gpus / 80)}


def paced(point, speed=1.0):
    """The same engine under a rate or a trace. Its throughput is what it is offered, and its speed sets the latency."""
    offered = (point.load.rate or point.load.speed) * 100
    return {
        name: offered if name.startswith(("output", "total")) else value for name, value in curve(point, speed).items()
    }


def made_up(
    out, recipe, figures=curve, night=0, noise=0.005, provenance=None, real=False, overloaded=lambda point: False
):
    """`figures` gives a point's, or None for one that fails. `noise` is each figure's interval, as a share."""
    out = Path(out).resolve()
    made = sb.Cluster.load("local").with_(runtime="docker").plan(recipe, rehearse=not real)
    created = FIRST_NIGHT + night * DAY
    record = replace(new_record(1, made.site, str(out), made.points, made.jobs, {}), created=created)
    write_submission(out, record, made.jobs, Manifest(out.name, out.name, recipe.name, created, not real))
    shutil.rmtree(out / "code")
    for job in made.jobs:
        (out / "jobs" / job.name / "end.json").write_text('{"state": "succeeded", "unfinished": []}')
    fakes = {point.id: job.sessions[-1].fakes for job in made.jobs for point in job.points}
    for point in made.points:
        result = {"id": point.id, "attempt": 1, "simulated": not real, "started_at": created + 600}
        if found := figures(point):
            widths = {name: value * noise for name, value in found.items() if noise and name != "requests"}
            result |= {"state": "succeeded", "metrics": found, "ci95": widths, "provenance": provenance}
            result |= {"fakes": fakes[point.id], "overloaded": overloaded(point)}
        else:
            result |= {"state": "failed", "error": {"kind": "out_of_memory", "message": "worker-0 ran out of memory."}}
        (folder := out / "points" / point.id / "attempt-1").mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result))
    return sb.Run.open(out)


def layouts(images=(OLD,), concurrency=(8, 32, 128, 512), **fields):
    """TP4, TP8 and DEP8, with each image."""
    sweep = {"deployment.workers": [{"tp": 4}, {"tp": 8}, {"dp": 8, "ep": 8}], "deployment.engine.image": list(images)}
    return bench({"load": {"isl": 1024, "osl": 1024, "concurrency": list(concurrency)}}, sweep=sweep, **fields)


def nights(folder, count, slower_from=None, spike_at=None):
    """With 0.5% of noise. From one night on, the image and the driver are new, and TP8 is 10% slower."""
    draw = random.Random(7)
    for night in range(count):
        is_new = slower_from is not None and night >= slower_from

        def figures(point, is_new=is_new, is_spike=night == spike_at):
            speed = 0.9 if is_new and point.label == "TP8" else 1
            return curve(point, speed * draw.gauss(0.8 if is_spike else 1, 0.005))

        recipe = layouts([NEW if is_new else OLD], concurrency=(32, 128), name="nightly")
        provenance = {"drivers": ["6.14" if is_new else "6.12"]}
        made_up(Path(folder, f"nightly-{night:03}"), recipe, figures, night, provenance=provenance)
    return Path(folder)


SIX_FLAGS = {
    "max-num-seqs": [128, 256],
    "max-num-batched-tokens": [8192, 16384],
    "gpu-memory-utilization": [0.85, 0.9],
    "kv-cache-dtype": ["auto", "fp8"],
    "block-size": [16, 32],
    "enable-chunked-prefill": [True, False],
}


def six_flags(varied=6):
    """A sweep over the first so many of `SIX_FLAGS`."""
    sweep = {f"deployment.engine.args.{name}": values for name, values in list(SIX_FLAGS.items())[:varied]}
    return bench(sweep=sweep, name="llama70b-flags")
