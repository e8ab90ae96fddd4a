"""NVIDIA Dynamo's front end, and how it and its workers find each other."""

from __future__ import annotations

from urllib.parse import quote

from slurm_bench.contract.diagnostics import Diagnostics, Signature
from slurm_bench.contract.placeholders import API_KEY, INTERFACE, LOOPBACK, OUT, SCRATCH, port
from slurm_bench.contract.processes import ROUTER, Post, Roster, Tool
from slurm_bench.spec.routers import Dynamo, Router
from slurm_bench.spec.services import ON_THE_NODE, Service
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, chosen_on_node, render, use, version_key
from slurm_bench.stack.engines.dynamo import OWN_IMAGE, VERSION
from slurm_bench.stack.engines.sglang.dynamo import DynamoSGLangStack
from slurm_bench.stack.engines.trtllm.dynamo import DynamoTRTLLMStack
from slurm_bench.stack.engines.vllm.dynamo import DynamoVLLMStack
from slurm_bench.stack.routers.base import URL, Command, Credentials, Front, RouterStack

PACKAGE = "ai-dynamo"
_OF_ITS_PLANNER = "aisimulate kubernetes"
"""Neither the front end nor a worker imports these."""
_ZMQ_BY_DEFAULT_SINCE = (1, 3)
_ETCD = """etcd --name etcd --data-dir {scratch}/etcd-{port} --log-level warn --logger zap
    --listen-client-urls http://{host}:{port} --advertise-client-urls http://{host}:{port}
    --listen-peer-urls http://127.0.0.1:{peer_port} --initial-advertise-peer-urls http://127.0.0.1:{peer_port}
    --initial-cluster etcd=http://127.0.0.1:{peer_port}"""
_NATS = "nats-server --addr {host} --port {port} --jetstream --store_dir {scratch}/nats-{port}"
_CREDENTIALS = {
    "etcd": Credentials(
        # In seconds. A session would expire after 5 idle minutes, which is less than large weights take to load.
        Launch(env={"ETCD_AUTH_TOKEN_TTL": str(365 * 24 * 3600)}),
        [
            Post("/v3/auth/user/add", {"name": "root", "password": API_KEY}),
            Post("/v3/auth/role/add", {"name": "root"}),
            Post("/v3/auth/user/grant", {"user": "root", "role": "root"}),
            Post("/v3/auth/enable"),
        ],
    ),
    "nats": Credentials(
        Launch(
            args={"config": f"{OUT}/nats.conf"},
            env={"NATS_QUOTED_TOKEN": f"'{API_KEY}'"},  # Unquoted, a key that begins with digits is read as a number.
            files={"nats.conf": "authorization { token: $NATS_QUOTED_TOKEN }\n"},
        )
    ),
}
_SIGN_IN = {"etcd": {"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": API_KEY}, "nats": {"NATS_AUTH_TOKEN": API_KEY}}
_TURNED_AWAY = "Rejected incompatible workers"
_QUIET = {"DYN_LOG": "warn,request_span=warn"}
"""Or the front end logs eight lines for each request."""
_LOG = (
    "info,dynamo_runtime::pipeline::network::ingress::push_handler=warn,request_span=warn,"
    "tower_http::trace::on_failure=off"
)
"""Without a line for each request, or an error for each time that a starting worker is asked for its health."""


def _router(front: Front) -> Dynamo:
    assert isinstance(front.router, Dynamo)
    return front.router


def _uses_nats(front: Front) -> bool:
    router, image = _router(front), OWN_IMAGE.search(front.image or "")
    release = version_key(router.version or (image and image[1]) or "") or _ZMQ_BY_DEFAULT_SINCE
    events = router.event_plane or ("nats" if release < _ZMQ_BY_DEFAULT_SINCE else "zmq")
    return "nats" in (router.request_plane, events)


def _guarded_services(front: Front) -> list[str]:
    """A service that the recipe brings in the place of ours has whatever credentials the recipe gives it."""
    env = front.serving[0].role.env
    needed = {
        "etcd": not front.one_host and not env.get("ETCD_ENDPOINTS"),
        "nats": _uses_nats(front) and not env.get("NATS_SERVER"),
    }
    ours = [name for name, is_needed in needed.items() if is_needed and name not in front.deployment.services]
    return [] if front.key is KeyUse.OFF else ours


def _env(front: Front, node: int) -> dict[str, str]:
    env = {
        "DYN_LOG": _LOG,
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        "DYN_REQUEST_PLANE": _router(front).request_plane,
        "DYN_TCP_RPC_HOST": front.address(node),
        "DYN_TCP_RESPONSE_STREAM_HOST": "lo" if front.one_host else INTERFACE,
        "DYN_EVENT_PLANE_HOST": front.address(node),
    }
    if plane := _router(front).event_plane:
        env["DYN_EVENT_PLANE"] = plane
    if _uses_nats(front):
        env["NATS_SERVER"] = "nats://{nats.host}:{nats.port}"
    for name in _guarded_services(front):
        env |= _SIGN_IN[name]
    if not front.one_host:  # Its files are watched by inotify, which does not see another host's writes.
        return {**env, "ETCD_ENDPOINTS": "http://{etcd.host}:{etcd.port}"}
    # A folder for each start, or the workers of the one before would still be listed.
    folder = f"{SCRATCH}/discovery-{port(ROUTER, 'http')}"
    return {**env, "DYN_DISCOVERY_BACKEND": "file", "DYN_STORE_KV": "file", "DYN_FILE_KV": folder}


class DynamoStack(RouterStack):
    workers_of = {"vllm": DynamoVLLMStack(), "sglang": DynamoSGLangStack(), "trtllm": DynamoTRTLLMStack()}
    version = VERSION
    policies = ("round-robin", "random", "power-of-two", "least-loaded", "kv", "device-aware-weighted")
    diagnostics = Diagnostics(
        [
            Signature("image", r"No module named '?dynamo", "The engine's Python lacks Dynamo. Read the log's start."),
            Signature("fabric", r"Unable to create lease|Failed to connect to NATS", vague=True),
            Signature(
                "bad_argument",
                _TURNED_AWAY,
                "Dynamo takes only workers whose model files and settings agree. Compare what each node has.",
            ),
        ],
        fatal=[_TURNED_AWAY],
    )
    ignores = {"request_timeout": "Its front end sets no limit on a request. Remove it."}
    owned = {
        **use("policy", "router-mode"),
        **use("request_plane", "request-plane"),
        **use("event_plane", "event-plane"),
        **chosen_on_node("http-host", "http-port", "discovery-backend", "store-kv"),
    }
    takes_key = False

    def command(self, front: Front) -> Command:
        router = front.router
        ours = {"http-host": LOOPBACK, "http-port": port(ROUTER, "http"), "router-mode": router.policy}
        argv = ["python3", "-m", "dynamo.frontend", *render({**ours, **router.args})]
        env = {**_env(front, 0), **_QUIET, "DYN_DISABLE_FRONTEND_ADMIN_API": "1"}
        return Command(argv, Launch(env=env, ports={"http": 1}))

    def for_worker(self, front: Front, member: Member) -> Launch:
        own = {"DYN_SYSTEM_HOST": member.http_host, "DYN_SYSTEM_PORT": port(member.name, "http")}
        if not front.one_host and member.http_host == LOOPBACK:
            own["DYN_SELF_HOST_METADATA"] = "0"  # The front end reads the model's files itself.
        return Launch(args={"request-plane": _router(front).request_plane}, env=_env(front, member.node) | own)

    def services(self, front: Front) -> dict[str, Service]:
        image = None if OWN_IMAGE.search(front.image or "") else ON_THE_NODE
        found = {}
        if not front.one_host:
            found["etcd"] = Service.parse({"command": _ETCD, "image": image, "health": "/health"})
        if _uses_nats(front):
            found["nats"] = Service.parse({"command": _NATS, "image": image})
        return found

    def credentials(self, front: Front) -> dict[str, Credentials]:
        return {name: _CREDENTIALS[name] for name in _guarded_services(front)}

    def starts_first(self, deployment: AnyDeployment) -> bool:
        return True

    def roster(self, front: Front) -> Roster:
        """Its health page answers 200 with no worker at all."""
        return Roster(
            f"{URL}/health",
            len(front.serving),
            entries="instances",
            identity="instance_id",
            where={"endpoint": "generate"},
            mark=None,
            models=f"{URL}/v1/models",
            routed=f"{URL}/v1/models/{quote(front.deployment.model)}/ready",
        )

    def package(self, front: Front) -> Tool:
        version = front.router.version
        requirement = f"{PACKAGE}=={version or self.version}"
        return Tool(PACKAGE, requirement, pinned=bool(version), pythons="3.13 3.12 3.11 3.10", without=_OF_ITS_PLANNER)

    def rehearsal_settings(self, router: Router) -> dict[str, object]:
        # The simulator's workers are written for one release, which may lack the flags of another.
        args = {} if router.version in (None, self.version) else {"args": None}
        return {"version": self.version, "request_plane": "tcp", "event_plane": "zmq", **args}
