"""Configurations of well-known models, and `fit` for a folder that holds one."""

from pathlib import Path

import slurm_bench as sb
from tests.helpers.memory.observed import MODELS, write_model
from tests.helpers.support import bench

GIB = 1 << 30
LLAMA_8B = MODELS["meta-llama/Llama-3.1-8B-Instruct"]["config"] | {"max_position_embeddings": 131072}
LLAMA_70B = LLAMA_8B | {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64}
LLAMA_70B["intermediate_size"] = 28672
DEEPSEEK = MODELS["deepseek-ai/DeepSeek-V3"]["config"] | {"max_position_embeddings": 163840}
DEEPSEEK_BYTES = 688_586_727_753
GPT_OSS = MODELS["openai/gpt-oss-120b"]["config"] | {"max_position_embeddings": 131072}
QWEN_HYBRID = MODELS["Qwen/Qwen3.5-397B-A17B"]["config"]
SGLANG = {"deployment.engine.kind": "sglang", "deployment.engine.version": "1.0.1"}


def flags(**values):
    return {f"deployment.engine.args.{name.replace('_', '-')}": value for name, value in values.items()}


def layout(**sizes):
    return {"deployment.workers": sizes}


def recipe(config, *changes, size=None):
    """Requests of 1,024 + 1,024 tokens on one H100 with vLLM, for a model in a folder."""
    model = write_model(Path("model"), config, size)
    return bench(
        {"deployment.model": model, "deployment.hardware": "h100", "load.isl": 1024, "load.osl": 1024}, *changes
    )


def fit(config, *changes, size=None):
    (role,) = sb.Cluster().fit(recipe(config, *changes, size=size)).roles
    return role
