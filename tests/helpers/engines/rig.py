"""The real engines on the sandbox: their deployments, and a user who has them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_bench.spec.parsing import merge
from tests.helpers.sandbox import stranger
from tests.helpers.sandbox.rig import STATE, Account, cancel_all_jobs, finish, need_sandbox
from tests.helpers.support import ENVS, bench, tool, write_gsm8k

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
KV_BYTES_PER_TOKEN = LAYERS * 3 * 64 * 2 * 4
"""The model's layers, KV heads and head size, for keys and values, in float32."""
VLLM = {
    "kind": "vllm",
    "args": {
        "enforce-eager": True,
        "dtype": "float32",
        "max-model-len": 1024,
        "kv-cache-memory-bytes": "256M",
        "max-num-seqs": 8,
        "max-num-batched-tokens": 512,
        "compilation-config": {"custom_ops": ["none"]},
    },
    "env": {
        "PATH": f"{ENVS}/vllm/bin:/usr/bin:/bin",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(STATE / "home/sbench/vllm-cache"),  # Or each test's first start inspects the model anew.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCH_COMPILE_DISABLE": 1,  # Or the first request waits most of a minute for its sampler.
    },
}
SGLANG = {
    "kind": "sglang",
    "version": "1.0.1",
    "args": {
        "device": "cpu",
        "attention-backend": "torch_native",
        "dtype": "float32",
        "max-total-tokens": 8192,
        "context-length": 1024,
        "disable-overlap-schedule": True,
    },
    "env": {"PATH": f"{ENVS}/sglang/bin:/usr/bin:/bin", "SGLANG_USE_CPU_ENGINE": 1, "MC_FORCE_TCP": 1},
}
CONTEXT_FLAGS = {"vllm": "max-model-len", "sglang": "context-length"}
UNFORESEEN = {
    "deployment.engine.wrapper": "env -u VLLM_ALLOW_LONG_MAX_MODEL_LEN -u SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
}
"""`plan` leaves a long context to the engine if a wrapper handles the variable that allows one."""
DEPLOYMENTS = {
    "vllm-nixl": {"hardware": "node", "engine": VLLM, "prefill": {}, "decode": {}, "transfer": "nixl"},
    "sglang-mooncake": {
        "hardware": "node",
        "engine": SGLANG,
        "prefill": {},
        "decode": {"args": {"disaggregation-decode-retraction-backup": "cpu_tensor"}},
        "transfer": "mooncake",
    },
    "vllm-dp2": {
        "hardware": "cpu",
        "engine": VLLM,
        "workers": {"dp": 2},
        "router": {"kind": "vllm-router", "policy": "consistent_hash"},
    },
    "vllm": {"hardware": "cpu", "engine": VLLM},
    "sglang": {"hardware": "cpu", "engine": SGLANG},
}
MASTER = [str(ENVS / "vllm/bin/mooncake_master"), "--port={port}", "--metrics_port={metrics_port}"]
STORE = {
    "deployment.services.store.command": MASTER,
    "deployment.engine.env.MOONCAKE_CONFIG_PATH": "{files}/store.json",
    "deployment.engine.files": {
        "store.json": {
            "master_server_address": "{store.host}:{store.port}",
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "device_name": "",
            "global_segment_size": "256MB",
            "local_buffer_size": "64MB",
        }
    },
    "deployment.prefill.args": {
        "enable-prefix-caching": False,
        "kv-transfer-config": {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"},
    },
}
"""For vllm-nixl. Its prefill finds a prefix only in the store."""
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": 1, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""In a virtual machine, much of an engine's start goes on page faults."""
ENV = {"HF_HUB_CACHE": str(ENVS / "hf/hub"), "HF_HUB_OFFLINE": 1, "VLLM_NO_USAGE_STATS": 1, "OMP_NUM_THREADS": 1}
PROBLEMS = [
    {"question": f"A crate holds {n} pears. How many do two hold?", "answer": f"Twice {n}.\n#### {2 * n}"}
    for n in range(1, 7)
]
SHORT = {"isl": 32, "osl": 4, "concurrency": 1, "requests": 2, "warmup": 0}


def engineer(name):
    """A user who is not root, on a cluster whose nodes hold one worker each."""
    for path in ("vllm/bin/vllm", "sglang/bin/python", "hf/.has-model"):
        tool(path)
    need_sandbox()
    user = Account("login", "sbench", STATE / "home" / "sbench" / f"{name}-{os.urandom(2).hex()}")
    user.patience_s = 900
    user.poll_often()
    user.defaults = {"partition": "gpu", "gpu_request": "none", "fabric": "none"}
    write_gsm8k(user.home, PROBLEMS)
    lm_eval = user.program("lm_eval", f'cd "{user.home}" && exec {tool("model/bin/lm_eval")} "$@"')
    etcd = str(tool("etcd/usr/bin/etcd"))
    user.cluster(
        hardware_types={"node": {"vendor": "none", "gpus_per_node": 1}},
        programs={"aiperf": str(tool("aiperf/bin/aiperf")), "lm-eval": str(lm_eval), "etcd": etcd},
        env=ENV | HUGE_PAGES,
    )
    user.write("recorder.py", Path(__file__).with_name("recorder.py").read_text())
    return user


def on_both_engines(act):
    """What `act(user, engine)` returns, as a future for each engine. They run at once, as each takes one core."""
    users = {engine: engineer(engine) for engine in CONTEXT_FLAGS}
    with ThreadPoolExecutor() as threads:
        futures = {engine: threads.submit(act, user, engine) for engine, user in users.items()}
    cancel_all_jobs()
    return futures


def recipe(user, deployment, *changes, **fields):
    data = {"deployment": {"model": MODEL, **DEPLOYMENTS[deployment]}, "load": SHORT}
    for change in changes:
        data = merge.apply(data, change)
    made = bench(name=deployment, timeouts={"startup": "10m", "stall": "2m", "job": "20m"}, **data, **fields)
    return user.write("recipe.yaml", made.to_yaml())


def behind_dynamo(user):
    """The change that has the job install Dynamo beside the engine."""
    shim = user.write("shim/sitecustomize.py", Path(__file__).with_name("shims").joinpath("dynamo.py").read_text())
    wheels = tool("dynamo-wheels/.complete").parent
    env = {"PYTHONPATH": str(shim.parent), "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": str(wheels)}
    return {"deployment.engine.env": env, "deployment.router": {"kind": "dynamo", "policy": "kv"}}


def recorder(user, mode, says_it_sends_the_key=True):
    """The load in which recorder.py is the client."""
    command = ["/usr/bin/python3", str(user.home / "recorder.py"), mode, "{url}", "{model}", "{out}"]
    args = {"api-key": True} if says_it_sends_the_key else {}
    return {"isl": None, "osl": None, "client": {"kind": "custom", "command": command, "args": args}}


def watched(user, *arguments):
    """Run a command that submits and waits. Returns how it ended, and what a second user got from the job's ports."""
    waiting = user.start("slurm-bench", *arguments)
    visit = stranger.visit_once_ready(user, waiting, MODEL)
    return finish(waiting, user.patience_s), visit


def rows_of(user, run, *options):
    return user.cli("results", run, "--json", *options).json


def recording(run, row):
    return json.loads(next(Path(run).glob(f"points/{row['id']}/attempt-*/custom/recording.json")).read_text())


def logs(run):
    return {path: path.read_text(errors="replace") for path in Path(run).rglob("*.log")}


def tracebacks(run):
    return [str(path) for path, text in logs(run).items() if "Traceback" in text]
