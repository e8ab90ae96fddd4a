"""`vllm bench serve`, in Python and in Rust."""

from __future__ import annotations

from slurm_bench.contract.placeholders import OUT, SEED
from slurm_bench.contract.processes import Tool
from slurm_bench.spec.load import PointLoad, VLLMBench
from slurm_bench.stack.base import Launch, chosen_on_node, use
from slurm_bench.stack.clients.base import ClientStack, Target, goodput_limits


def _burstiness(load: PointLoad) -> float | str | None:
    if load.rate and load.arrival == "constant":
        return "inf"
    return load.burstiness if load.burstiness != 1 else None


class VLLMBenchStack(ClientStack):
    # Its range ratio spreads lengths to both sides, which is not what range_ratio means.
    lacks = ("prompts", "turns", "duration", "range_ratio")
    engine = "vllm"
    owned = {
        **use("concurrency", "max-concurrency"),
        **use("isl", "random-input-len"),
        **use("osl", "random-output-len"),
        **use("requests", "num-prompts"),
        **chosen_on_node("base-url", "host", "port", "result-dir", "result-filename"),
    }

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return ["vllm", "bench", "serve"]

    def tool(self, client: VLLMBench) -> Tool:
        return Tool("vllm", "vllm")

    def launch(self, load: PointLoad, target: Target) -> Launch:
        chat = load.api == "chat"
        return Launch(
            args={
                "backend": "openai-chat" if chat else "openai",
                "base-url": target.url,
                "endpoint": "/v1/chat/completions" if chat else "/v1/completions",
                "model": target.tokenizer,
                "served-model-name": target.deployment.model,
                "dataset-name": "random",
                "random-input-len": (load.isl or 0) - load.shared_prefix,
                "random-prefix-len": load.shared_prefix,
                "random-output-len": load.osl,
                "random-range-ratio": 0,
                "num-prompts": load.request_limit,
                "num-warmups": load.warmup_requests,
                "max-concurrency": load.concurrency,
                "request-rate": load.rate,
                "burstiness": _burstiness(load),
                "ignore-eos": load.ignore_eos,
                "extra-body": dict(load.extra_body) or None,
                "goodput": goodput_limits(load, {"ttft_ms": "ttft", "tpot_ms": "tpot", "e2e_ms": "e2el"}),
                "seed": SEED,
                "disable-tqdm": True,
                "save-result": True,
                "save-detailed": True,
                "result-dir": OUT,
                "result-filename": "vllm-bench.json",
            }
        )

    def stand_in(self, load: PointLoad) -> PointLoad:
        return load.with_(client="builtin")


class VLLMRustBenchStack(VLLMBenchStack):
    """The binary is inside the package and not on PATH. With this variable, `vllm` replaces itself by it."""

    def launch(self, load: PointLoad, target: Target) -> Launch:
        return Launch(args=super().launch(load, target).args, env={"VLLM_USE_RUST_BENCH": "1"})
