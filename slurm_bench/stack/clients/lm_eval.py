"""lm-eval, the client that measures accuracy."""

from __future__ import annotations

from slurm_bench.spec.load import Accuracy
from slurm_bench.stack.base import Tool, overlay, render
from slurm_bench.stack.clients.base import OUT, Target

TOOL = Tool("lm-eval", "lm-eval[api]==0.4.13", "0.4.8")


def command(accuracy: Accuracy, target: Target) -> list[str]:
    chat = accuracy.api == "chat"
    model = {
        "model": target.deployment.model,
        "base_url": target.url + ("/v1/chat/completions" if chat else "/v1/completions"),
        "num_concurrent": accuracy.concurrency,
        "max_retries": 1,
        "timeout": 3600,
        "tokenized_requests": False,
        "tokenizer_backend": "none",
        "max_length": 1_000_000,  # Or it would cut long prompts; the server knows its own limit.
    }
    args = {
        "model": "local-chat-completions" if chat else "local-completions",
        "model-args": ",".join(f"{name}={value}" for name, value in model.items()),
        "apply-chat-template": chat,
        "tasks": accuracy.task,
        "include-path": accuracy.include_path,
        "num-fewshot": accuracy.fewshot,
        "limit": accuracy.limit,
        "gen-kwargs": f"max_gen_toks={accuracy.max_tokens}",
        "log-samples": True,
        "output-path": OUT,
    }
    flags = overlay(args, accuracy.args)
    return ["lm_eval", *render({name.replace("-", "_"): value for name, value in flags.items()})]
