"""Read an engine's argv, and refuse what the engine would."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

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
        kv-transfer-config torch-profiler-dir""",
    "trtllm": "oversubscribe allow-run-as-root host port tp-size ep-size pp-size extra-llm-api-options",
}
"""The planner's flags that the engines are known to have. `scripts/check-flags` holds them to the makers' source."""
DYNAMO_FLAGS = """model model-path served-model-name disaggregation-mode request-plane kv-events-config
    data-parallel-hybrid-lb extra-engine-args publish-events-and-metrics"""
OPTIONS = (
    "fault",
    "at",
    "role",
    "once",
    "startup_s",
    "speed",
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
)
"""What SLURM_BENCH_SIMULATE can set, as name=value,name=value."""


def refuse(problem: str) -> NoReturn:
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(2)


def _flags_in(argv: list[str]) -> dict[str, str]:
    flags = {}
    for word, following in zip(argv, [*argv[1:], "--"]):
        if word.startswith("--") or word in ("-tp", "-pp"):
            name, equals, value = word.lstrip("-").partition("=")
            takes_next = not equals and not following.startswith(("--", "-tp", "-pp"))
            head, dot, keys = name.partition(".")
            flags[head.replace("_", "-") + dot + keys] = following if takes_next else value
    return flags


def _options_in(path: str) -> dict[str, str]:
    """TensorRT-LLM's file, as if it were flags."""
    options = json.loads(Path(path).read_bytes())
    flags = {name.replace("_", "-"): json.dumps(value) for name, value in options.items() if value is not False}
    reuses = options.get("kv_cache_config", {}).get("enable_block_reuse", True)
    return flags if reuses else {**flags, "no-enable-prefix-caching": ""}


class Settings:
    def __init__(self, about: dict[str, Any], argv: list[str]) -> None:
        self.engine: str = about["engine"]
        self.role: str = about["role"]
        self.gpus: int = about["gpus"]
        self.dynamo: dict[str, str] = about.get("dynamo", {})
        """For a worker behind Dynamo: the model's name, and the tokenizer's folder."""
        self.flags = _flags_in(argv)
        self.options = dict(
            pair.partition("=")[::2] for pair in os.environ.get("SLURM_BENCH_SIMULATE", "").split(",") if pair
        )
        for name in self.options.keys() - set(OPTIONS):
            refuse(f"argument SLURM_BENCH_SIMULATE: {name} is not one of {', '.join(OPTIONS)}")
        if self.options.get("role", self.role) != self.role:
            self.options = {}
        custom = self.engine == "custom"
        if not custom:
            self._check_flags(about["user_flags"])
        told = not (custom or self.dynamo)
        self.host: str = self.flags["host"] if told else about["host"]
        self.address: str = about.get("address", self.host)
        """Where its other ranks and its peers reach it."""
        self.port = int(self.flags.get("server-port") or self.flags["port"] if told else about["port"])
        if self.engine == "trtllm":
            self.flags |= _options_in(self.flags.get("extra-llm-api-options") or self.flags["extra-engine-args"])
        self.model = self.flags.get("served-model-name") or (argv[2] if self.engine == "vllm" else "")
        self.ranks = self._ranks()
        self.transfer = self.mapping("kv-transfer-config")
        self.serves = "headless" not in self.flags and not self.number("node-rank")
        self.started = time.monotonic()
        self.key = self._key()
        self.has_middleware = "slurm_bench_guard.RequireKey" in argv
        if not custom:
            self._check_ranks()

    def _check_flags(self, user_flags: list[str]) -> None:
        if self.engine not in PLANNER_FLAGS:
            refuse(f"argument engine: the simulator knows {', '.join(PLANNER_FLAGS)} and custom, and not {self.engine}")
        ours = PLANNER_FLAGS[self.engine].split() + (DYNAMO_FLAGS.split() if self.dynamo else [])
        known = [*ours, *(flag.lstrip("-") for flag in user_flags)]
        if unknown := [flag for flag in self.flags if flag not in known]:
            refuse(f"unrecognized arguments: --{' --'.join(unknown)}")

    def _ranks(self) -> int:
        if self.engine in ("atom", "trtllm"):
            splits = self.flags.keys() & {"enable-dp-attention", "enable-attention-dp"}
            return self.number("tp", "tensor-parallel-size") if splits else 1
        return self.number("dp-size", "attn-dp-size", "data-parallel-size") or 1

    @property
    def metrics_path(self) -> str | None:
        if self.engine != "trtllm":
            return "/metrics"
        if self.dynamo:
            return "/metrics" if self.flags.keys() & {"publish-metrics", "publish-events-and-metrics"} else None
        return "/prometheus/metrics" if "return-perf-metrics" in self.flags else None

    def draft_tokens(self) -> int:
        if "speculative-algorithm" in self.flags:
            return self.number("speculative-num-steps") or 3
        if self.engine == "atom" and "method" in self.flags:
            return self.number("num-speculative-tokens") or 1
        config = self.mapping("speculative-config") if self.engine in ("vllm", "trtllm") else {}
        keys = ("num_speculative_tokens", "max_draft_len", "num_nextn_predict_layers")
        return next((int(config[key]) for key in keys if config.get(key)), 0)

    def _key(self) -> str | None:
        """The API key that the engine itself would ask for."""
        if self.engine == "vllm":
            return os.environ.get("VLLM_API_KEY")
        return self.flags.get("api-key") if self.engine == "sglang" else None

    def number(self, *names: str) -> int:
        return next((int(self.flags[name]) for name in names if self.flags.get(name, "").isdigit()), 0)

    def option(self, name: str, default: float = 0) -> float:
        return float(self.options.get(name, default))

    def mapping(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            return dict(json.loads(self.flags.get(name, "{}")))
        refuse(f"argument --{name}: not valid JSON")

    def _check_ranks(self) -> None:
        nodes, pipeline = self.number("nnodes") or 1, self.number("pp-size", "pipeline-parallel-size") or 1
        if self.engine in ("atom", "trtllm"):
            here, rest = self.number("tp", "tensor-parallel-size") * (self.number("pp") or pipeline), 0
        elif self.engine == "sglang":
            width = self.number("tp-size") or 1
            if width % self.ranks or width % (self.number("ep-size") or 1):
                refuse("argument --tp-size: must be divisible by --dp-size and --ep-size")
            leader = self.flags.get("dist-init-addr", "").rpartition(":")[0]
            if self.role == "prefill" and self.serves and leader not in ("", self.flags["host"]):
                refuse("argument --dist-init-addr: prefill looks for its bootstrap server there, and not at --host")
            here, rest = divmod(width * pipeline, nodes)
        else:
            local = self.number("data-parallel-size-local") or self.ranks
            if self.number("data-parallel-start-rank") + local > self.ranks:
                refuse("argument --data-parallel-start-rank: the local ranks go past --data-parallel-size")
            here, rest = divmod((self.number("tensor-parallel-size") or 1) * pipeline * local, nodes)
        if rest or self.number("node-rank") >= nodes:
            refuse(f"argument --nnodes: the ranks do not add up over {nodes} nodes")
        visible = os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible and "SLURM_BENCH_TASKS" not in os.environ and len(visible.split(",")) != here:
            refuse(f"argument --tp-size: the ranks do not add up: {here} on this node, for the GPUs {visible}")

    def rendezvous(self) -> tuple[str, int, int] | None:
        """Where the processes of a worker that spans nodes meet, and how many they are."""
        flags, nodes = self.flags, self.number("nnodes")
        if nodes > 1 and "dist-init-addr" in flags:
            host, _, port = flags["dist-init-addr"].rpartition(":")
            return host, int(port), nodes
        if nodes > 1:
            return flags["master-addr"], self.number("master-port"), nodes
        if (local := self.number("data-parallel-size-local")) and "data-parallel-hybrid-lb" not in self.flags:
            return flags["data-parallel-address"], self.number("data-parallel-rpc-port"), self.ranks // local
        return None

    def side_ports(self) -> list[int]:
        """The other ports that the engine would bind, so that a clash shows in a rehearsal too."""
        extra = self.transfer.get("kv_connector_extra_config", {})
        blocks = [(self.number("nccl-port"), 1), (int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 0)), self.ranks)]
        if self.serves:
            blocks += [(int(extra.get(name, 0)), self.gpus) for name in ("handshake_port", "notify_port")]
        if self.serves and "dist-init-addr" in self.flags:
            blocks.append((int(self.flags["dist-init-addr"].rpartition(":")[2]) + 1, 5))
        return [first + n for first, count in blocks if first for n in range(count)]

    @property
    def bootstrap_host(self) -> str:
        return self.flags["host"] if self.engine == "sglang" else self.address

    def bootstrap_port(self) -> int:
        port = self.number("disaggregation-bootstrap-port") or int(os.environ.get("VLLM_MOONCAKE_BOOTSTRAP_PORT", 0))
        return port if self.role == "prefill" else 0
