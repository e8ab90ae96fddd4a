"""This module starts TensorRT-LLM as a Dynamo worker."""

from __future__ import annotations

from slurm_bench.contract.placeholders import OUT
from slurm_bench.errors import FieldError
from slurm_bench.stack.base import Launch, Member, Role, render
from slurm_bench.stack.engines import dynamo
from slurm_bench.stack.engines.trtllm import TRTLLMStack, options

_PUBLISH = "publish-events-and-metrics"
"""The flag that turns KV events on, in the one spelling that every release accepts."""
_FLAGS = (_PUBLISH, "publish-kv-events", "publish-metrics", "kv-block-size", "conversation-affinity", "modality")


class DynamoTRTLLMStack(dynamo.DynamoWorker, TRTLLMStack):
    routes = dynamo.ROUTES
    known_faults = dynamo.FAULTS

    def program(self, member: Member, model_path: str) -> list[str]:
        flags = {
            "model-path": model_path,
            "served-model-name": member.role.deployment.model,
            "disaggregation-mode": member.role.name if member.role.name != "worker" else None,
            "extra-engine-args": f"{OUT}/{options.FILE}",
        }
        return [*self.launcher(member), "python3", "-m", "dynamo.trtllm", *render(flags)]

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        publishes = dynamo.publishes_kv_events(member.role) and "publish-kv-events" not in member.role.args
        return super().launch(member, model_path, startup_s) | Launch(args={_PUBLISH: publishes})

    def flag_for(self, name: str) -> str | None:
        return name if name in (*_FLAGS, "request-plane") or dynamo.is_dynamo_flag(name) else None

    def predict_rejection(self, role: Role) -> None:
        if flag := next(filter(role.args.get, options.FLAGS), None):
            raise FieldError(role.arg_path(flag), "is a flag of trtllm-serve, which Dynamo replaces. Remove it.")
