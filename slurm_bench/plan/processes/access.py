"""Who can reach a deployment: which processes listen on loopback, and where the API key is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY, LOOPBACK, host, port
from slurm_bench.contract.processes import Process
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import CustomClient, PointLoad
from slurm_bench.stack.base import PYTHON, KeyUse, Member, Role
from slurm_bench.stack.routers import ROUTERS, engine_of


def sends_key(load: PointLoad) -> bool:
    """Whether the client is known to send the key. A custom one is, if its recipe mentions the key."""
    client = load.client
    if not isinstance(client, CustomClient):
        return True
    return bool(client.args.get("api-key")) or "OPENAI_API_KEY" in " ".join(client.command)


def key_use(roles: Sequence[Role], clients_send_key: bool) -> KeyUse:
    """A key that the recipe asks for is always required. The default key is required wherever it can work."""
    deployment = roles[0].deployment
    router = deployment.router
    said = [role.args.get("api-key") for role in roles] + [router.args.get("api-key") if router else None]
    if any(said):
        return KeyUse.REQUIRED
    if any(value is False for value in said):
        return KeyUse.OFF
    if not clients_send_key:
        return KeyUse.NOT_BY_CLIENT
    is_carried = all(map(engine_of(deployment).takes_default_key, roles))
    if is_carried and (not router or ROUTERS[router.kind].passes_key(deployment)):
        return KeyUse.REQUIRED
    return KeyUse.NOT_BY_SERVERS


def with_access(member: Member, use: KeyUse, one_host: bool) -> Member:
    """The member with its key, and with its node's address wherever another node must reach it."""
    role = member.role
    member = replace(member, key=KeyUse.OFF if role.args.get("api-key") is False else use)
    if one_host:
        return member
    engine, outward = engine_of(role.deployment), host(member.node)
    is_split = isinstance(role.deployment, Disaggregated)
    shares_cache = (
        is_split or role.deployment.services or any(flag.startswith(engine.cache_flags) for flag in role.args)
    )
    is_gated = engine.is_gated(role) and use is not KeyUse.OFF
    # The router, the clients and the supervisor are all on the first node.
    is_called_from_afar = member.node > 0 and engine.serves(member) and not is_gated
    return replace(
        member,
        address=outward if member.spans_nodes or shares_cache else LOOPBACK,
        http_host=outward if is_called_from_afar or (is_split and engine.peers_use_http_host(role)) else LOOPBACK,
    )


def _gate_name(node: int) -> str:
    return f"gate.{node}"  # No service can have this name.


def is_behind_gate(member: Member, one_host: bool) -> bool:
    engine = engine_of(member.role.deployment)
    return not one_host and member.node > 0 and member.http_host == LOOPBACK and engine.serves(member)


def gate_url(member: Member) -> str:
    return f"http://{host(member.node)}:{port(_gate_name(member.node), member.name)}"


def gates(members: Iterable[Member]) -> list[Process]:
    """One process on each node of these members, through which the supervisor reaches their loopback ports."""
    found: dict[int, Process] = {}
    for member in members:
        name, argv = _gate_name(member.node), [*PYTHON, "gate", host(member.node)]
        gate = found.setdefault(member.node, Process(name, "gate", member.node, [], argv, {KEY_VARIABLE: API_KEY}))
        gate.argv.append(f"{port(name, member.name)}:{port(member.name, 'http')}")
        gate.ports[member.name] = 1
    return list(found.values())
