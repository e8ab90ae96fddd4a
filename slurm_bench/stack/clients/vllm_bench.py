"""This module builds the command of `vllm bench serve`, in its Python and Rust versions."""

from __future__ import annotations

from slurm_bench.contract.placeholders import OUT, SEED
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import Launch, owned_flags
from slurm_bench.stack.clients.base import ClientStack, Target, goodput_slos


def _burstiness(load: PointLoad) -> float | str | None:
    if load.rate and load.arrival == "constant":
        return "inf"
    return load.burstiness if load.burstiness != 1 else None


class VLLMBenchStack(ClientStack):
    # vLLM's --random-range-ratio spreads lengths to both sides, which is not what range_ratio means.
    unsupported_fields = ("prompts", "turns", "duration", "range_ratio")
    engine = "vllm"
    owned = owned_flags(
        concurrency=["max-concurrency"],
        isl=["random-input-len"],
        osl=["random-output-len"],
        requests=["num-prompts"],
        on_node=["base-url", "host", "port", "result-dir", "result-filename"],
    )

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return ["vllm", "bench", "serve"]

    def launch(self, load: PointLoad, target: Target) -> Launch:
        chat = load.api == "chat"
        return Launch(
            args={
                "backend": "openai-chat" if chat else "openai",
                "base-url": target.url,
                "endpoint": "/v1/chat/completions" if chat else "/v1/completions",
                "model": target.tokenizer,
                "served-model-name": target.model,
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
                "goodput": goodput_slos(load, {"ttft_ms": "ttft", "tpot_ms": "tpot", "e2e_ms": "e2el"}),
                "seed": SEED,
                "disable-tqdm": True,
                "save-result": True,
                "save-detailed": True,
                "result-dir": OUT,
                "result-filename": "vllm-bench.json",
            }
        )


class VLLMRustBenchStack(VLLMBenchStack):
    """The Rust binary is inside the package and not on PATH. With VLLM_USE_RUST_BENCH, `vllm` executes it."""

    def launch(self, load: PointLoad, target: Target) -> Launch:
        return Launch(args=super().launch(load, target).args, env={"VLLM_USE_RUST_BENCH": "1"})
