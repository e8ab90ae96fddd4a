"""Decide which processes listen only on loopback, and which require the API key. See docs/topics/network.md."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY, LOOPBACK, host, port
from slurm_bench.contract.processes import Process
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import CustomClient, PointLoad
from slurm_bench.stack.base import PYTHON, KeyUse, Member, Role
from slurm_bench.stack.routers import ROUTERS, engine_stack


def sends_key(load: PointLoad) -> bool:
    """Return whether the load's client is known to send the key. A custom client is if its recipe mentions the key."""
    client = load.client
    if not isinstance(client, CustomClient):
        return True
    return bool(client.args.get("api-key")) or "OPENAI_API_KEY" in " ".join(client.command)


def key_use(roles: Sequence[Role], clients_send_key: bool) -> KeyUse:
    """Decide where the key is required: always if the recipe asks for one, and otherwise wherever it can work."""
    deployment = roles[0].deployment
    router = deployment.router
    key_settings = [role.args.get("api-key") for role in roles] + [router.args.get("api-key") if router else None]
    if any(key_settings):
        return KeyUse.REQUIRED
    if any(value is False for value in key_settings):
        return KeyUse.OFF
    if not clients_send_key:
        return KeyUse.NOT_BY_CLIENT
    engine_takes_key = all(map(engine_stack(deployment).takes_default_key, roles))
    if engine_takes_key and (not router or ROUTERS[router.kind].passes_key(deployment)):
        return KeyUse.REQUIRED
    return KeyUse.NOT_BY_SERVERS


def with_access(member: Member, use: KeyUse, one_host: bool) -> Member:
    """Return the member with its use of the key, and with its node's address wherever another node must reach it."""
    role = member.role
    member = replace(member, key=KeyUse.OFF if role.args.get("api-key") is False else use)
    if one_host:
        return member
    engine, node_address = engine_stack(role.deployment), host(member.node)
    is_disaggregated = isinstance(role.deployment, Disaggregated)
    has_cache_flag = any(flag.startswith(engine.kv_sharing_flags) for flag in role.args)
    shares_cache = is_disaggregated or role.deployment.services or has_cache_flag
    is_gated = engine.is_gated(role) and use is not KeyUse.OFF
    # The router, the clients and the supervisor are all on the first node.
    has_remote_callers = member.node > 0 and engine.serves(member) and not is_gated
    has_http_peers = is_disaggregated and engine.peers_use_http_host(role)
    address = node_address if member.spans_nodes or shares_cache else LOOPBACK
    http_host = node_address if has_remote_callers or has_http_peers else LOOPBACK
    return replace(member, address=address, http_host=http_host)


def _gate_name(node: int) -> str:
    return f"gate.{node}"  # No service can have this name.


def is_behind_gate(member: Member, one_host: bool) -> bool:
    """Return whether the member serves on loopback on another node than the supervisor, which then needs a gate."""
    engine = engine_stack(member.role.deployment)
    return not one_host and member.node > 0 and member.http_host == LOOPBACK and engine.serves(member)


def gate_url(member: Member) -> str:
    return f"http://{host(member.node)}:{port(_gate_name(member.node), member.name)}"


def gates(members: Iterable[Member]) -> list[Process]:
    """Return a gate for each node of these members. A gate relays the supervisor's requests to loopback ports."""
    by_node: dict[int, Process] = {}
    for member in members:
        name, argv = _gate_name(member.node), [*PYTHON, "gate", host(member.node)]
        gate = by_node.setdefault(member.node, Process(name, "gate", member.node, [], argv, {KEY_VARIABLE: API_KEY}))
        gate.argv.append(f"{port(name, member.name)}:{port(member.name, 'http')}")
        gate.ports[member.name] = 1
    return list(by_node.values())
