"""This module builds the command of lm-eval, the client that measures accuracy."""

import json

from slurm_bench.contract.placeholders import OUT
from slurm_bench.contract.processes import Tool
from slurm_bench.spec.load import Accuracy
from slurm_bench.stack.base import overlay, render
from slurm_bench.stack.clients.base import Target

TOOL = Tool("lm-eval", "lm-eval[api]==0.4.13", "0.4.8")

_GSM8K_REASONING = {
    "task": "gsm8k_reasoning",
    "dataset_path": "openai/gsm8k",
    "dataset_name": "main",
    "fewshot_split": "train",
    "test_split": "test",
    "num_fewshot": 5,
    "output_type": "generate_until",
    "doc_to_text": "Problem: {{question}}\nWork it out, and finish with a line of the form `#### <number>`.\nSolution:",
    "doc_to_target": "{{answer}}",
    # A reasoning model may recite the few-shot examples, so there is no stop string, and the last number counts.
    "generation_kwargs": {"until": [], "do_sample": False, "temperature": 0.0},
    "filter_list": [
        {
            "name": "last-answer",
            "filter": [
                {"function": "regex", "regex_pattern": r"####[\s*$\\]*(-?\d[\d,]*(?:\.\d+)?)", "group_select": -1},
                {"function": "take_first"},
            ],
        }
    ],
    "metric_list": [
        {
            "metric": "exact_match",
            "aggregation": "mean",
            "higher_is_better": True,
            "regexes_to_ignore": [r"(?s).*#### ", ",", r"\.0+$"],
        }
    ],
    "metadata": {"version": 1},
}
_SHIPPED_TASKS = {"gsm8k_reasoning": _GSM8K_REASONING}


def files(accuracy: Accuracy) -> dict[str, str]:
    """Return the definition file of a task that slurm-bench ships, by name. It is JSON, which is valid YAML too."""
    if accuracy.task not in _SHIPPED_TASKS or accuracy.include_path:
        return {}
    return {f"{accuracy.task}.yaml": json.dumps(_SHIPPED_TASKS[accuracy.task], indent=2)}


def command(accuracy: Accuracy, target: Target) -> list[str]:
    chat = accuracy.api == "chat"
    model = {
        "model": target.model,
        "base_url": target.url + ("/v1/chat/completions" if chat else "/v1/completions"),
        "num_concurrent": accuracy.concurrency,
        "max_retries": accuracy.tries,
        "timeout": 3600,
        "tokenized_requests": False,
        "tokenizer_backend": "none",
        "max_length": 1_000_000,  # Otherwise lm-eval truncates long prompts. The server enforces its context length.
    }
    args = {
        "model": "local-chat-completions" if chat else "local-completions",
        "model-args": ",".join(f"{name}={value}" for name, value in model.items()),
        "apply-chat-template": chat,
        "tasks": accuracy.task,
        "include-path": OUT if files(accuracy) else accuracy.include_path,
        "num-fewshot": accuracy.fewshot,
        "limit": accuracy.limit,
        "gen-kwargs": f"max_gen_toks={accuracy.max_tokens}",
        "log-samples": True,
        "output-path": OUT,
    }
    flags = overlay(args, accuracy.args)
    return ["lm_eval", *render({name.replace("-", "_"): value for name, value in flags.items()})]
