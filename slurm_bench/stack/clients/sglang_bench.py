"""This module builds the command of SGLang's serving benchmark."""

from slurm_bench.contract.placeholders import OUT, SEED
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad, SGLangBench
from slurm_bench.stack.base import AnyDeployment, Launch, Route, owned_flags
from slurm_bench.stack.clients.base import ClientStack, Target
from slurm_bench.stack.engines.sglang import release
from slurm_bench.stack.routers import engine_stack


def _module(version: tuple[int, ...]) -> str:
    """Return the benchmark's Python module in this release of SGLang."""
    if version > (1, 0, 1):
        return "sglang.benchmark.server_traffic"
    return "sglang.benchmark.serving" if version >= (1,) else "sglang.bench_serving"


class SGLangBenchStack(ClientStack):
    unsupported_fields = ("prompts", "turns", "duration", "shared_prefix", "arrival", "burstiness")
    engine = "sglang"
    owned = owned_flags(
        concurrency=["max-concurrency"],
        isl=["random-input-len"],
        osl=["random-output-len"],
        requests=["num-prompts"],
        range_ratio=["random-range-ratio"],
        on_node=["base-url", "host", "port", "output-file"],
    )

    def program(self, load: PointLoad, target: Target) -> list[str]:
        assert isinstance(load.client, SGLangBench)
        if load.client.image:
            version = release(load.client.image, target.aliases)
        else:
            version = release(target.engine_image, target.aliases, target.deployment.engine)
        return ["python3", "-m", load.client.module or _module(version)]

    def route(self, load: PointLoad, deployment: AnyDeployment) -> Route:
        is_native = engine_stack(deployment).dialect == "generate" and load.api == "completions"
        return Route.GENERATE if is_native else super().route(load, deployment)

    def launch(self, load: PointLoad, target: Target) -> Launch:
        native = self.route(load, target.deployment) is Route.GENERATE
        return Launch(
            args={
                "backend": "sglang" if native else {"chat": "vllm-chat", "completions": "vllm"}[load.api],
                "base-url": target.url,
                "model": target.tokenizer,
                "served-model-name": target.model,
                "dataset-name": "random-ids",  # `random` would download ShareGPT.
                "tokenize-prompt": native,
                "random-input-len": load.isl,
                "random-output-len": load.osl,
                "random-range-ratio": load.range_ratio,
                "num-prompts": load.request_limit,
                "warmup-requests": load.warmup_requests,
                "max-concurrency": load.concurrency,
                "request-rate": load.rate,
                "disable-ignore-eos": not load.ignore_eos,
                "extra-request-body": dict(load.extra_body) or None,
                "pd-separated": isinstance(target.deployment, Disaggregated),
                "seed": SEED,
                "disable-tqdm": True,
                "output-details": True,
                "output-file": f"{OUT}/sglang-bench.jsonl",
            }
        )
