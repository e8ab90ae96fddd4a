"""This module builds the command of aiperf, for synthetic loads and for its AgentX scenario."""

from __future__ import annotations

import json
from collections.abc import Sequence

from slurm_bench.contract.placeholders import OUT, SEED, is_path
from slurm_bench.contract.processes import Tool
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import AIPerf, PointLoad
from slurm_bench.stack.base import AnyDeployment, Launch, Route, owned_flags
from slurm_bench.stack.clients.base import ClientStack, Target, goodput_slos
from slurm_bench.stack.routers import engine_stack, router_needs

_DEFAULT_CONNECTIONS = 2500
"""The size of aiperf's connection pool. A higher concurrency raises it, up to `_MAX_CONNECTIONS`."""
_MAX_CONNECTIONS = 65_000
_SHORT_KEEP_ALIVE_S = 4
"""Uvicorn closes an idle connection after 5 s, and a request that is sent on it at that moment fails."""
_SHORTEST_AGENTX_S = 900
"""The shortest duration that aiperf accepts for AgentX."""
_TIMEOUTS = {
    # aiperf allows 300 s to prepare a data set, and AgentX's traces take up to a quarter of an hour.
    "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "1800",
    "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "1800",
    # In milliseconds. A busy server may leave a long prompt unread for longer than the default of 30 s.
    "AIPERF_HTTP_TCP_USER_TIMEOUT": "900000",
}
_GOODPUT_NAMES = {"ttft_ms": "time_to_first_token", "tpot_ms": "inter_token_latency", "e2e_ms": "request_latency"}


def _is_agentx(load: PointLoad) -> bool:
    return isinstance(load.client, AIPerf) and load.client.scenario == "agentx"


def _arrivals(load: PointLoad) -> dict[str, object]:
    if load.burstiness != 1:
        return {"arrival-pattern": "gamma", "arrival-smoothness": load.burstiness}
    return {"arrival-pattern": load.arrival if load.rate else None}


class AIPerfStack(ClientStack):
    unsupported_fields = ("prompts", "turns", "range_ratio")
    reads_key_variable = False
    takes_several_urls = True
    owned = owned_flags(
        concurrency=["concurrency"],
        isl=["isl", "synthetic-input-tokens-mean"],
        osl=["osl", "output-tokens-mean"],
        requests=["request-count"],
        extra_body=["extra-inputs"],
        on_node=["url", "artifact-dir", "output-artifact-dir"],
    )

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return ["aiperf", "profile"]

    def tool(self, client: AIPerf) -> Tool:
        requirement = f"aiperf=={client.version or '0.13.0'}"
        return Tool("aiperf", requirement, "0.13.0", pinned=bool(client.version), pythons="3.13 3.12 3.11")

    def route(self, load: PointLoad, deployment: AnyDeployment) -> Route:
        return Route.CHAT if _is_agentx(load) else super().route(load, deployment)

    def launch(self, load: PointLoad, target: Target) -> Launch:
        assert isinstance(load.client, AIPerf)
        launch = Launch(
            args={
                "model": target.model,
                "tokenizer": load.client.tokenizer or target.tokenizer,
                "url": target.front_ends,
                "endpoint-type": "chat" if _is_agentx(load) else load.api,
                "streaming": True,
                "use-server-token-count": True,
                "concurrency": load.concurrency,
                "benchmark-duration": load.duration,
                "request-rate": load.rate,
                **_arrivals(load),
                "goodput": " ".join(goodput_slos(load, _GOODPUT_NAMES)) or None,
                "random-seed": SEED,
                "artifact-dir": OUT,
                "ui-type": "none",
                # The job samples the GPUs and the engines itself, in the same way for every client.
                "no-gpu-telemetry": not load.client.args.get("gpu-telemetry"),
                "no-server-metrics": not load.client.args.get("server-metrics"),
            },
            env=dict(_TIMEOUTS),
        )
        if load.concurrency > _DEFAULT_CONNECTIONS:  # Waiting for a free connection would count as TTFT.
            launch.env["AIPERF_HTTP_CONNECTION_LIMIT"] = str(min(load.concurrency, _MAX_CONNECTIONS))
        if not engine_stack(target.deployment).keeps_connections:
            launch.env["AIPERF_HTTP_KEEPALIVE_TIMEOUT"] = str(_SHORT_KEEP_ALIVE_S)
        if header := router_needs(target.deployment, load).session_header:
            launch.env[f"AIPERF_HTTP_{header.upper().replace('-', '_')}_FROM_CORRELATION_ID"] = "1"
        body = dict(load.extra_body)
        if _is_agentx(load):
            launch.args |= {
                "scenario": "inferencex-agentx-mvp",
                "public-dataset": "semianalysis_cc_traces_weka_062126",
                "request-count": load.requests,
                "tokenizer-trust-remote-code": True,
            }
            launch.env["AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID"] = "1"
        else:
            body = {"ignore_eos": True, **body} if load.ignore_eos else body
            launch.args |= {
                "isl": (load.isl or 0) - load.shared_prefix,
                "osl": load.osl,
                "prefix-prompt-length": load.shared_prefix or None,
                "num-prefix-prompts": 1 if load.shared_prefix else None,
                "request-count": load.request_limit,
                "warmup-request-count": load.warmup_requests or None,
                # With fewer prompts than requests, aiperf would repeat them, and hit the prefix cache.
                "num-dataset-entries": (load.request_limit or 100 * load.concurrency) + load.warmup_requests,
            }
        launch.args["extra-inputs"] = json.dumps(body) if body else None
        return launch

    def unset_variables(self, launch: Launch) -> tuple[str, ...]:
        # In offline mode, aiperf looks for the tokenizer in Hugging Face's cache only, and fails on a folder.
        in_folder = is_path(str(launch.args["tokenizer"]))
        return ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") if in_folder else ()

    def rehearsal_load(self, load: PointLoad) -> PointLoad | None:
        if not _is_agentx(load):
            return None
        return load.with_(
            client="builtin",
            isl=load.isl or 512,
            osl=load.osl or 32,
            turns=4,
            rate=None,
            arrival=None,
            burstiness=None,
            duration=None,
            requests=load.requests or 4 * load.concurrency,
        )

    def sets_lengths(self, load: PointLoad) -> bool:
        return not _is_agentx(load)

    def varies_prompts(self, load: PointLoad) -> bool:
        return not _is_agentx(load)

    def ignored_fields(self, load: PointLoad) -> Sequence[str]:
        return (*self.always_ignored, "shared_prefix", "warmup") if _is_agentx(load) else self.always_ignored

    def predict_rejection(self, load: PointLoad) -> None:
        super().predict_rejection(load)
        assert isinstance(load.client, AIPerf)
        is_too_short = _is_agentx(load) and load.duration and load.duration < _SHORTEST_AGENTX_S
        if is_too_short and not load.client.args.get("unsafe-override"):
            raise FieldError(
                "load.duration",
                f"is {load.duration:g} s, and aiperf refuses AgentX for under {_SHORTEST_AGENTX_S} s. "
                "Raise it, or for a trial give the client `unsafe-override: true`.",
            )

    def validate(self, load: PointLoad) -> None:
        super().validate(load)
        if _is_agentx(load) and not load.duration:
            raise FieldError("load.duration", "is missing. AgentX replays its traces for a time, such as 30m.")
