"""Parse a simulated engine's command line and options, and reject the mistakes that the real engine would reject."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from slurm_bench.node.simulator import flag_values

PLANNER_FLAGS = {
    "vllm": """served-model-name host port tensor-parallel-size data-parallel-size pipeline-parallel-size
        enable-expert-parallel headless data-parallel-rpc-port data-parallel-size-local data-parallel-start-rank
        data-parallel-address nnodes node-rank master-addr master-port kv-transfer-config kernel-config
        all2all-backend profiler-config middleware revision tokenizer-revision""",
    "sglang": """model-path served-model-name host port tp-size dp-size enable-dp-attention ep-size pp-size nccl-port
        enable-metrics dist-init-addr nnodes node-rank disaggregation-mode disaggregation-bootstrap-port
        disaggregation-transfer-backend disaggregation-ib-device moe-a2a-backend deepep-mode chunked-prefill-size
        max-running-requests attn-dp-size incremental-streaming-output watchdog-timeout revision
        speculative-draft-model-revision api-key""",
    "atom": """model served-model-name host server-port port tp pp enable-dp-attention enable-expert-parallel
        kv-transfer-config torch-profiler-dir timeout-keep-alive""",
    "trtllm": "oversubscribe allow-run-as-root host port tp-size ep-size pp-size extra-llm-api-options",
}
"""The flags that the planner may pass to each engine. `scripts/check-flags` checks them against the engines' source."""
DYNAMO_FLAGS = """model model-path served-model-name disaggregation-mode request-plane kv-events-config
    data-parallel-hybrid-lb extra-engine-args publish-events-and-metrics"""
"""The further flags that the planner may pass to a worker behind Dynamo."""
OPTIONS = (
    "fault",
    "at",
    "above",
    "role",
    "worker",
    "once",
    "startup_s",
    "speed",
    "prefill_speed",
    "decode_speed",
    "batch_cost",
    "link_gb_per_s",
    "ttft_ms",
    "tpot_ms",
    "curve",
    "noise",
    "drift",
    "seed",
    "kv_tokens",
    "tokens_per_chunk",
    "input_factor",
    "stop_after",
    "status",
    "recompute",
    "lenient",
)
"""The options that SLURM_BENCH_SIMULATE can set, as name=value,name=value. docs/topics/rehearsal.md describes them."""


def refuse(problem: str) -> NoReturn:
    """Exit with a usage error, as argparse does."""
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(2)


def _parse_flags(argv: list[str]) -> dict[str, str]:
    """Return each flag's value by its name without dashes. A flag without a value maps to an empty string."""
    flags = {}
    for word, following in zip(argv, [*argv[1:], "--"]):
        if word.startswith("--") or word in ("-tp", "-pp"):
            name, equals, value = word.lstrip("-").partition("=")
            takes_next = not equals and not following.startswith(("--", "-tp", "-pp"))
            head, dot, keys = name.partition(".")
            flags[head.replace("_", "-") + dot + keys] = following if takes_next else value
    return flags


def _further_model_names(argv: list[str]) -> list[str]:
    """Return all served names, and the names of the LoRA adapters, which are given as NAME=PATH or as JSON."""
    words: list[str] = []
    for flag in {"--served-model-name", "--lora-modules"}.intersection(argv):
        words += takewhile(lambda word: not word.startswith("-"), argv[argv.index(flag) + 1 :])
    return [json.loads(word)["name"] if word.startswith("{") else word.partition("=")[0] for word in words]


def _read_trtllm_options(path: str) -> dict[str, str]:
    """Return the settings in TensorRT-LLM's options file as if they were flags."""
    options = json.loads(Path(path).read_bytes())
    flags = {name.replace("_", "-"): json.dumps(value) for name, value in options.items() if value is not False}
    reuses = options.get("kv_cache_config", {}).get("enable_block_reuse", True)
    return flags if reuses else {**flags, "no-enable-prefix-caching": ""}


class Settings:
    """The configuration of one simulated worker process. `planned` is what the planner knows besides `argv`."""

    def __init__(self, planned: dict[str, Any], argv: list[str]) -> None:
        self.engine: str = planned["engine"]
        self.role: str = planned["role"]
        self.gpus: int = planned["gpus"]
        self.dynamo: dict[str, str] = planned.get("dynamo", {})
        """The model's name and the tokenizer's folder for a worker behind Dynamo, and otherwise empty."""
        self.flags = _parse_flags(argv)
        pairs = filter(None, os.environ.get("SLURM_BENCH_SIMULATE", "").split(","))
        self.options = dict(pair.partition("=")[::2] for pair in pairs)
        name = planned.get("worker")
        if unknown := [option for option in self.options if option not in OPTIONS]:
            refuse(f"argument SLURM_BENCH_SIMULATE: {unknown[0]} is not one of {', '.join(OPTIONS)}")
        if self.options.get("role", self.role) != self.role or self.options.get("worker", name) != name:
            self.options = {}
        self.is_lenient = "lenient" in self.options
        """Whether the recipe's flags and the requests' fields go unchecked, for a release newer than our tables."""
        is_custom = self.engine == "custom"
        if not is_custom:
            self._check_flags(planned["user_flags"])
        has_host_flags = not (is_custom or self.dynamo)
        self.host: str = self.flags["host"] if has_host_flags else planned["host"]
        self.address: str = planned.get("address", self.host)
        """The address at which the worker's other ranks and its peers reach this process."""
        self.port = int((self.flags.get("server-port") or self.flags["port"]) if has_host_flags else planned["port"])
        if self.engine == "trtllm":
            self.flags |= _read_trtllm_options(
                self.flags.get("extra-llm-api-options") or self.flags["extra-engine-args"]
            )
        path = argv[2] if self.engine == "vllm" else self.flags.get("model", "")
        self.model = self.flags.get("served-model-name") or path
        self.model_names = [name.rstrip("/") for name in (self.model, *_further_model_names(argv))]
        """The names by which a request may ask for the model or one of its adapters."""
        self.ranks = self._ranks()
        """The number of DP ranks."""
        self.transfer = self.json_flag("kv-transfer-config")
        self.serves = "headless" not in self.flags and not self.int_flag("node-rank")
        """Whether this process serves HTTP. Of a worker that spans nodes, only the leader does."""
        self.started = time.monotonic()
        self.key = {"vllm": os.environ.get("VLLM_API_KEY"), "sglang": self.flags.get("api-key")}.get(self.engine)
        """The API key that the engine itself would require."""
        self.has_middleware = "slurm_bench_guard.RequireKey" in argv
        if not is_custom:
            self._check_ranks()

    def _check_flags(self, user_flags: list[str]) -> None:
        if self.engine not in PLANNER_FLAGS:
            refuse(f"argument engine: the simulator knows {', '.join(PLANNER_FLAGS)} and custom, and not {self.engine}")
        planner_flags = PLANNER_FLAGS[self.engine].split() + (DYNAMO_FLAGS.split() if self.dynamo else [])
        known = [*planner_flags, *(flag.lstrip("-") for flag in user_flags)]
        if unknown := [flag for flag in self.flags if flag not in known]:
            refuse(f"unrecognized arguments: --{' --'.join(unknown)}")
        if not self.is_lenient and (problem := flag_values.find_problem(self.engine, self.flags)):
            refuse(problem)

    def _ranks(self) -> int:
        if self.engine in ("atom", "trtllm"):
            splits = self.flags.keys() & {"enable-dp-attention", "enable-attention-dp"}
            return self.int_flag("tp", "tensor-parallel-size") if splits else 1
        return self.int_flag("dp-size", "attn-dp-size", "data-parallel-size") or 1

    @property
    def metrics_path(self) -> str | None:
        if self.engine != "trtllm":
            return "/metrics"
        if self.dynamo:
            return "/metrics" if self.flags.keys() & {"publish-metrics", "publish-events-and-metrics"} else None
        return "/prometheus/metrics" if "return-perf-metrics" in self.flags else None

    def draft_tokens(self) -> int:
        """Return the number of tokens drafted in each step, which is 0 without speculative decoding."""
        if "speculative-algorithm" in self.flags:
            return self.int_flag("speculative-num-steps") or 3
        if self.engine == "atom" and "method" in self.flags:
            return self.int_flag("num-speculative-tokens") or 1
        config = self.json_flag("speculative-config") if self.engine in ("vllm", "trtllm") else {}
        keys = ("num_speculative_tokens", "max_draft_len", "num_nextn_predict_layers")
        return next((int(config[key]) for key in keys if config.get(key)), 0)

    def int_flag(self, *names: str) -> int:
        """Return the value of the first of these flags that is given as a whole number, or 0."""
        return next(filter(None, (flag_values.as_count(self.flags.get(name, "")) for name in names)), 0)

    def option(self, name: str, default: float = 0) -> float:
        """Return a numeric option of SLURM_BENCH_SIMULATE."""
        return float(self.options.get(name, default))

    def json_flag(self, name: str) -> dict[str, Any]:
        """Return the JSON object that a flag holds, which is empty if the flag is not given."""
        with contextlib.suppress(ValueError):
            return dict(json.loads(self.flags.get(name, "{}")))
        refuse(f"argument --{name}: not valid JSON")

    def _check_ranks(self) -> None:
        """Refuse parallelism flags that contradict each other, or the number of GPUs that this process was given."""
        nodes, pipeline = self.int_flag("nnodes") or 1, self.int_flag("pp-size", "pipeline-parallel-size") or 1
        if self.engine in ("atom", "trtllm"):
            node_gpus, rest = self.int_flag("tp", "tensor-parallel-size") * (self.int_flag("pp") or pipeline), 0
        elif self.engine == "sglang":
            width = self.int_flag("tp-size") or 1
            if width % self.ranks or width % (self.int_flag("ep-size") or 1):
                refuse("argument --tp-size: must be divisible by --dp-size and --ep-size")
            leader = self.flags.get("dist-init-addr", "").rpartition(":")[0]
            if self.role == "prefill" and self.serves and leader not in ("", self.flags["host"]):
                refuse("argument --dist-init-addr: prefill looks for its bootstrap server there, and not at --host")
            node_gpus, rest = divmod(width * pipeline, nodes)
        else:
            local = self.int_flag("data-parallel-size-local") or self.ranks
            if self.int_flag("data-parallel-start-rank") + local > self.ranks:
                refuse("argument --data-parallel-start-rank: the local ranks go past --data-parallel-size")
            node_gpus, rest = divmod((self.int_flag("tensor-parallel-size") or 1) * pipeline * local, nodes)
        if rest or self.int_flag("node-rank") >= nodes:
            refuse(f"argument --nnodes: the ranks do not add up over {nodes} nodes")
        visible = os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible and "SLURM_BENCH_TASKS" not in os.environ and len(visible.split(",")) != node_gpus:
            refuse(f"argument --tp-size: the ranks do not add up: {node_gpus} on this node, for the GPUs {visible}")

    def rendezvous(self) -> tuple[str, int, int] | None:
        """Return the host and port at which the processes of a multi-node worker meet, and their number."""
        flags, nodes = self.flags, self.int_flag("nnodes")
        if nodes > 1 and "dist-init-addr" in flags:
            host, _, port = flags["dist-init-addr"].rpartition(":")
            return host, int(port), nodes
        if nodes > 1:
            return flags["master-addr"], self.int_flag("master-port"), nodes
        if (local := self.int_flag("data-parallel-size-local")) and "data-parallel-hybrid-lb" not in self.flags:
            return flags["data-parallel-address"], self.int_flag("data-parallel-rpc-port"), self.ranks // local
        return None

    def side_ports(self) -> list[int]:
        """Return the other ports that the engine would bind, so that a port conflict shows in a rehearsal too."""
        extra = self.transfer.get("kv_connector_extra_config", {})
        blocks = [(self.int_flag("nccl-port"), 1), (int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 0)), self.ranks)]
        if self.serves:
            blocks += [(int(extra.get(name, 0)), self.gpus) for name in ("handshake_port", "notify_port")]
        if self.serves and "dist-init-addr" in self.flags:
            blocks.append((int(self.flags["dist-init-addr"].rpartition(":")[2]) + 1, 5))
        return [first + n for first, count in blocks if first for n in range(count)]

    @property
    def bootstrap_host(self) -> str:
        return self.flags["host"] if self.engine == "sglang" else self.address

    def bootstrap_port(self) -> int:
        """Return the port of a prefill worker's bootstrap server, or 0 if the worker has none."""
        port = self.int_flag("disaggregation-bootstrap-port") or int(os.environ.get("VLLM_MOONCAKE_BOOTSTRAP_PORT", 0))
        return port if self.role == "prefill" else 0
