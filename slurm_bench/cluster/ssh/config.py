"""Where an SSH host is and how to get there, from the cluster file and the user's SSH settings."""

from __future__ import annotations

import getpass
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from slurm_bench.cluster.ssh.settings import Settings, look_up
from slurm_bench.errors import ClusterError
from slurm_bench.spec.cluster import SSH

USUAL_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_DEFAULTS = {
    "port": "22",
    "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
    "globalknownhostsfile": "/etc/ssh/ssh_known_hosts",
}


@dataclass(frozen=True)
class Hop:
    alias: str
    host: str
    port: int
    user: str
    identities: tuple[str, ...]
    certificates: tuple[str, ...]
    identities_only: bool
    agent: str | None
    """The agent's socket, $VARIABLE for the variable that names it, or None for no agent."""
    known_hosts: tuple[str, ...]
    key_alias: str | None
    control_path: str | None
    """Where the user's ControlMaster listens, while one runs."""
    proxy_command: str | None
    jump: Hop | None

    @property
    def key_name(self) -> str:
        """The host's name in known_hosts."""
        return self.key_alias or (self.host if self.port == 22 else f"[{self.host}]:{self.port}")

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + (f":{self.port}" if self.port != 22 else "")


class _Host:
    """The settings of `[user@]host[:port]`."""

    def __init__(self, target: str, user: str | None = None, port: int | None = None) -> None:
        named_user, _, address = target.removeprefix("ssh://").rpartition("@")
        parts = re.fullmatch(r"\[(.+)\](?::(\d+))?", address) or re.fullmatch(r"([^:]+):(\d+)", address)
        self.alias = parts[1] if parts else address
        if parts and parts[2]:
            port = port or int(parts[2])
        user = user or named_user
        self.settings: Settings = look_up(self.alias, user, port)
        self.name = self.get("hostname") or self.alias
        self.port = port or int(self.get("port"))
        self.user = user or self.get("user") or getpass.getuser()

    def get(self, keyword: str) -> str:
        """Empty for a setting that is off."""
        value = self.settings.get(keyword, [_DEFAULTS.get(keyword, "")])[0]
        return "" if value.lower() == "none" else value

    def expand(self, text: str) -> str:
        here = socket.gethostname()
        tokens = {
            "%": "%",
            "d": Path.home(),
            "h": self.name,
            "i": os.getuid(),
            "k": self.get("hostkeyalias") or self.alias,
            "L": here.partition(".")[0],
            "l": here,
            "n": self.alias,
            "p": self.port,
            "r": self.user,
            "u": getpass.getuser(),
        }
        return re.sub(r"%(.)", lambda token: str(tokens.get(token[1], token[0])), text)

    def paths(self, keyword: str) -> list[str]:
        named = [path for path in self.settings.get(keyword, ()) if path.lower() != "none"]
        return [os.path.expandvars(self.expand(path)) for path in named]

    @property
    def identities(self) -> list[str]:
        """Those that the settings name. With none, ssh lists all the usual ones, whether they exist or not."""
        named = self.paths("identityfile")
        return [] if set(USUAL_KEYS) <= set(named) else named

    @property
    def agent(self) -> str | None:
        (named, *_) = self.settings.get("identityagent", ["SSH_AUTH_SOCK"])
        if named == "SSH_AUTH_SOCK":
            return "$SSH_AUTH_SOCK"
        return os.path.expanduser(self.get("identityagent")) or None

    @property
    def known_hosts(self) -> list[str]:
        listed = f"{self.get('userknownhostsfile')} {self.get('globalknownhostsfile')}"
        # ssh prints the paths unquoted, so only a space before another path parts them.
        return [path.strip('"') for path in re.split(r' (?="?[/~])', listed.strip())]


def resolve(ssh: SSH) -> Hop:
    return _hop(ssh.host, ssh, [], 0)


def _hop(target: str, ssh: SSH, before: list[str], depth: int) -> Hop:
    """`before` holds the jump hosts on the way, where a later host's ProxyJump has named them."""
    if depth > 8:
        raise ClusterError(f"The ProxyJump settings of {ssh.host} form a loop.")
    last = depth == 0
    host = _Host(target, ssh.user, ssh.port) if last else _Host(target)
    jumps = before or list(filter(None, host.expand(host.get("proxyjump")).split(",")))
    if jumps == [target]:  # `Host *` sends the jump host through itself.
        jumps = []
    known_hosts = [ssh.known_hosts] if ssh.known_hosts else []
    if not (known_hosts and last):
        known_hosts += host.known_hosts
    return Hop(
        alias=host.alias,
        host=host.name,
        port=host.port,
        user=host.user,
        identities=tuple(map(os.path.expanduser, [*filter(None, [ssh.identity_file]), *host.identities])),
        certificates=tuple(map(os.path.expanduser, host.paths("certificatefile"))),
        identities_only=host.get("identitiesonly").lower() == "yes",
        agent=host.agent,
        known_hosts=tuple(map(os.path.expanduser, known_hosts)),
        key_alias=host.get("hostkeyalias") or None,
        control_path=host.get("controlpath") or None,
        proxy_command=host.expand(host.get("proxycommand")) or None,
        jump=_hop(jumps[-1], ssh, jumps[:-1], depth + 1) if jumps else None,
    )
