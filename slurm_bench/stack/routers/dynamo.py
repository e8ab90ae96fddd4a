"""This module starts NVIDIA Dynamo's front end, and the services through which it finds its workers."""

import re
from collections.abc import Container
from urllib.parse import quote

from slurm_bench.contract.diagnostics import Diagnostics, Signature
from slurm_bench.contract.placeholders import API_KEY, INTERFACE, LOOPBACK, OUT, SCRATCH, port
from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.contract.processes import ROUTER, Post, Roster, Tool
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.routers import Router
from slurm_bench.spec.services import NO_CONTAINER, Service
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, owned_flags, render, version_key
from slurm_bench.stack.engines.dynamo import RUNTIME_IMAGE, VERSION, router_spec
from slurm_bench.stack.engines.sglang.dynamo import DynamoSGLangStack
from slurm_bench.stack.engines.trtllm.dynamo import DynamoTRTLLMStack
from slurm_bench.stack.engines.vllm.dynamo import DynamoVLLMStack
from slurm_bench.stack.routers.base import RouterCommand, RouterContext, RouterStack, ServiceSettings

PACKAGE = "ai-dynamo"
REPLICA_SYNC = "router-replica-sync"
"""The flag with which front ends tell each other of the requests that they have in flight."""
NATS_MAX_PAYLOAD_MB = 64
"""The most that NATS allows. Its default of 1 MB would refuse prompts of more than about 150,000 tokens."""
_SKIPPED_REQUIREMENTS = "aisimulate kubernetes"
"""The requirements of Dynamo's planner component. Neither the front end nor a worker imports them."""
_ZMQ_BY_DEFAULT_SINCE = (1, 3)
_ETCD = """etcd --name etcd --data-dir {scratch}/etcd-{port} --log-level warn --logger zap
    --listen-client-urls http://{host}:{port} --advertise-client-urls http://{host}:{port}
    --listen-peer-urls http://127.0.0.1:{peer_port} --initial-advertise-peer-urls http://127.0.0.1:{peer_port}
    --initial-cluster etcd=http://127.0.0.1:{peer_port}"""
_NATS = "nats-server --addr {host} --port {port} --jetstream --store_dir {scratch}/nats-{port}"
_ETCD_LOGIN = ServiceSettings(
    # In seconds. An etcd login would expire after 5 idle minutes, which is less than large weights take to load.
    Launch(env={"ETCD_AUTH_TOKEN_TTL": str(365 * 24 * 3600)}),
    [
        Post("/v3/auth/user/add", {"name": "root", "password": API_KEY}),
        Post("/v3/auth/role/add", {"name": "root"}),
        Post("/v3/auth/user/grant", {"user": "root", "role": "root"}),
        Post("/v3/auth/enable"),
    ],
)
_LOGIN_ENV = {
    "etcd": {"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": API_KEY},
    "nats": {"NATS_AUTH_TOKEN": API_KEY},
}
_AFFINITY_SETTING = re.compile("(session|conversation)[-_]affinity", re.IGNORECASE)
"""This matches the flags and variables that keep a session on one worker, or on one of TensorRT-LLM's DP ranks."""
_WORKERS_REJECTED = "Rejected incompatible workers"
_FRONT_END_LOGGING = {"DYN_LOG": "warn,request_span=warn"}
"""Without this filter, the front end logs eight lines for each request."""
_LOG_FILTER = (
    "info,dynamo_runtime::pipeline::network::ingress::push_handler=warn,request_span=warn,"
    "tower_http::trace::on_failure=off"
)
"""This filter drops the line for each request, and the error for each health check of a worker that is starting."""


def _uses_nats(context: RouterContext) -> bool:
    router, image = router_spec(context.deployment), RUNTIME_IMAGE.search(context.image or "")
    release = version_key(router.version or (image and image[1]) or "") or _ZMQ_BY_DEFAULT_SINCE
    events = router.event_plane or ("nats" if release < _ZMQ_BY_DEFAULT_SINCE else "zmq")
    return "nats" in (router.request_plane, events)


def _guarded_services(context: RouterContext) -> list[str]:
    """Return the services that require the API key. One that the recipe replaces keeps the recipe's credentials."""
    env = context.serving[0].role.env
    needed = {
        "etcd": not context.one_host and not env.get("ETCD_ENDPOINTS"),
        "nats": _uses_nats(context) and not env.get("NATS_SERVER"),
    }
    planned = [name for name, is_needed in needed.items() if is_needed and name not in context.deployment.services]
    return [] if context.key is KeyUse.OFF else planned


def _nats_settings(requires_key: bool) -> ServiceSettings:
    config = f"max_payload: {NATS_MAX_PAYLOAD_MB}MB\n"
    env = {}
    if requires_key:
        config += "authorization { token: $NATS_QUOTED_TOKEN }\n"
        env["NATS_QUOTED_TOKEN"] = f"'{API_KEY}'"  # Unquoted, a key that begins with digits is read as a number.
    return ServiceSettings(Launch(args={"config": f"{OUT}/nats.conf"}, env=env, files={"nats.conf": config}))


def _env(context: RouterContext, node: int) -> dict[str, str]:
    """Return the variables that the front end and the workers on this node have in common."""
    router = router_spec(context.deployment)
    env = {
        "DYN_LOG": _LOG_FILTER,
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        "DYN_REQUEST_PLANE": router.request_plane,
        "DYN_TCP_RPC_HOST": context.address(node),
        "DYN_TCP_RESPONSE_STREAM_HOST": "lo" if context.one_host else INTERFACE,
        "DYN_EVENT_PLANE_HOST": context.address(node),
    }
    if router.event_plane:
        env["DYN_EVENT_PLANE"] = router.event_plane
    if _uses_nats(context):
        env["NATS_SERVER"] = "nats://{nats.host}:{nats.port}"
    for name in _guarded_services(context):
        env |= _LOGIN_ENV[name]
    if not context.one_host:  # File discovery uses inotify, which does not see another host's writes.
        return {**env, "ETCD_ENDPOINTS": "http://{etcd.host}:{etcd.port}"}
    # Each server session gets a new folder. Otherwise the previous session's workers would still be listed.
    folder = f"{SCRATCH}/discovery-{port(ROUTER, 'http')}"
    return {**env, "DYN_DISCOVERY_BACKEND": "file", "DYN_STORE_KV": "file", "DYN_FILE_KV": folder}


def sets_replica_sync(args: Container[str], env: Container[str]) -> bool:
    """Return whether a front end's flags or variables turn `REPLICA_SYNC` on or off."""
    return REPLICA_SYNC in args or f"no-{REPLICA_SYNC}" in args or "DYN_ROUTER_REPLICA_SYNC" in env


class DynamoStack(RouterStack):
    worker_stacks = {"vllm": DynamoVLLMStack(), "sglang": DynamoSGLangStack(), "trtllm": DynamoTRTLLMStack()}
    version = VERSION
    policies = ("round-robin", "random", "power-of-two", "least-loaded", "kv", "device-aware-weighted")
    stateful_policies = ("power-of-two", "least-loaded", "device-aware-weighted")
    diagnostics = Diagnostics(
        [
            Signature("image", r"No module named '?dynamo", "The engine's Python lacks Dynamo. Read the log's start."),
            Signature("fabric", r"Unable to create lease|Failed to connect to NATS", vague=True),
            Signature(
                "bad_argument",
                _WORKERS_REJECTED,
                "Dynamo takes only workers whose model files and settings agree. Compare what each node has.",
            ),
        ],
        fatal=[_WORKERS_REJECTED],
    )
    ignored_fields = {"request_timeout": "Its front end sets no limit on a request. Remove it."}
    owned = owned_flags(
        policy=["router-mode"],
        request_plane=["request-plane"],
        event_plane=["event-plane"],
        on_node=["http-host", "http-port", "discovery-backend", "store-kv"],
    )
    takes_key = False

    def command(self, context: RouterContext) -> RouterCommand:
        router = context.router
        flags = {
            "http-host": LOOPBACK,
            "http-port": port(context.name, "http"),
            "router-mode": router.policy,
            # The policy weighs each worker's load, of which a front end would otherwise know only its own share.
            REPLICA_SYNC: router.count > 1 and router.policy == "kv" and not sets_replica_sync(router.args, router.env),
        }
        argv = ["python3", "-m", "dynamo.frontend", *render({**flags, **router.args})]
        env = {**_env(context, 0), **_FRONT_END_LOGGING, "DYN_DISABLE_FRONTEND_ADMIN_API": "1"}
        return RouterCommand(argv, Launch(env=env, ports={"http": 1}))

    def worker_launch(self, context: RouterContext, member: Member) -> Launch:
        env = {"DYN_SYSTEM_HOST": member.http_host, "DYN_SYSTEM_PORT": port(member.name, "http")}
        if not context.one_host and member.http_host == LOOPBACK:
            env["DYN_SELF_HOST_METADATA"] = "0"  # The front end reads the model's files itself.
        args = {"request-plane": router_spec(context.deployment).request_plane}
        return Launch(args, _env(context, member.node) | env)

    def services(self, context: RouterContext) -> dict[str, Service]:
        image = None if RUNTIME_IMAGE.search(context.image or "") else NO_CONTAINER
        services = {}
        if not context.one_host:
            services["etcd"] = Service.parse({"command": _ETCD, "image": image, "health": "/health"})
        if _uses_nats(context):
            services["nats"] = Service.parse({"command": _NATS, "image": image})
        return services

    def service_settings(self, context: RouterContext) -> dict[str, ServiceSettings]:
        guarded = _guarded_services(context)
        settings = {"etcd": _ETCD_LOGIN} if "etcd" in guarded else {}
        if _uses_nats(context) and "nats" not in context.deployment.services:
            settings["nats"] = _nats_settings(requires_key="nats" in guarded)
        return settings

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        """The front end tokenizes any prompt for the kv policy. Session affinity needs Dynamo's own header."""
        router = router_spec(deployment)
        programs = (router, deployment.engine, *deployment.roles.values())
        settings = [name for program in programs for name in (*program.args, *program.env)]
        has_affinity = any(_AFFINITY_SETTING.search(name) for name in settings)
        return RouterNeeds(session_header="X-Dynamo-Session-ID" if has_affinity else None)

    def starts_first(self, deployment: AnyDeployment) -> bool:
        return True

    def roster(self, context: RouterContext) -> Roster:
        """Count the registered instances, because the health page returns 200 even without any worker."""
        return Roster(
            f"{context.url}/health",
            len(context.serving),
            entries="instances",
            identity="instance_id",
            where={"endpoint": "generate"},
            mark=None,
            models=f"{context.url}/v1/models",
            routed=f"{context.url}/v1/models/{quote(context.deployment.model)}/ready",
        )

    def package(self, context: RouterContext) -> Tool:
        version = context.router.version
        requirement = f"{PACKAGE}=={version or self.version}"
        return Tool(
            PACKAGE, requirement, pinned=bool(version), pythons="3.13 3.12 3.11 3.10", without=_SKIPPED_REQUIREMENTS
        )

    def rehearsal_settings(self, router: Router) -> dict[str, object]:
        # The simulator's workers are written for one release, which may lack the flags of another.
        args = {} if router.version in (None, self.version) else {"args": None}
        return {"version": self.version, "request_plane": "tcp", "event_plane": "zmq", **args}
