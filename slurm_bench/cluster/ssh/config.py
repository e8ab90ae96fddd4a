"""Resolve an SSH host's address, credentials and jump hosts from the cluster file and the user's SSH settings."""

from __future__ import annotations

import getpass
import glob
import os
import pwd
import re
import shlex
import shutil
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import paramiko

from slurm_bench.common import shell
from slurm_bench.errors import ClusterError
from slurm_bench.spec.cluster import SSH

Settings = dict[str, list[str]]
"""The values of each setting, by its keyword in lower case. A value may still contain tokens such as %h."""
_SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
USUAL_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_DEFAULTS = {
    "port": "22",
    "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
    "globalknownhostsfile": "/etc/ssh/ssh_known_hosts",
}


@dataclass(frozen=True)
class Hop:
    """The resolved settings for one SSH host: the login node, or a jump host on the way to it."""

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
    """The socket of the user's ControlMaster, which exists only while one runs."""
    proxy_command: str | None
    jump: Hop | None
    """The jump host through which this host is reached."""

    @property
    def key_name(self) -> str:
        """The host's name in known_hosts."""
        return self.key_alias or (self.host if self.port == 22 else f"[{self.host}]:{self.port}")

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + (f":{self.port}" if self.port != 22 else "")


def _read_settings(alias: str, user: str | None, port: int | None) -> Settings:
    """Return the user's SSH settings for one host, as `ssh -G` prints them."""
    if not shutil.which("ssh"):
        return _read_without_openssh(alias)
    options = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    settings: Settings = {}
    for line in _ask_openssh([*options, "--", alias]).splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword, []).append(value)
    return settings


def _ask_openssh(arguments: list[str]) -> str:
    home, account_home = Path.home(), _account_home()
    if home == account_home:
        return _run_ssh_g(arguments)
    # ssh looks in the account's home folder, but all our other files follow $HOME.
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(f'Include "{home}/.ssh/config"\nInclude {_SYSTEM_CONFIG}\n')
        config.flush()
        printed = _run_ssh_g(["-F", config.name, *arguments])
    return printed.replace(f" {account_home}/.ssh/known_hosts", " ~/.ssh/known_hosts")


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return Path.home()


def _run_ssh_g(arguments: list[str]) -> str:
    done = shell.run(["ssh", "-G", *arguments], 30)
    if done.code:
        raise ClusterError(f"ssh cannot read its settings for {arguments[-1]}: {done.error_summary}")
    return done.out


def _read_without_openssh(alias: str) -> Settings:
    """Read the settings with paramiko, which understands the common part of the format."""
    folder = Path.home() / ".ssh"
    try:
        lines = [*_flatten(folder / "config", folder), "Host *", *_flatten(_SYSTEM_CONFIG, _SYSTEM_CONFIG.parent)]
        settings = paramiko.SSHConfig.from_text("\n".join(lines)).lookup(alias)
    except (paramiko.SSHException, ValueError) as error:
        raise ClusterError(f"{folder / 'config'} cannot be read without OpenSSH: {error}. Install `ssh`.") from None
    return {keyword: [value] if isinstance(value, str) else value for keyword, value in settings.items() if value}


def _flatten(path: Path, base: Path, depth: int = 0) -> list[str]:
    """Return a configuration file's lines with each Include expanded, which paramiko does not do."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    lines, block = [], "Host *"
    for line in text.splitlines():
        keyword, value = [*re.split(r"[\s=]+", line.strip(), maxsplit=1), ""][:2]
        if keyword.lower() == "include" and depth < 16:
            for pattern in shlex.split(value, comments=True):
                for included in sorted(glob.glob(str(base / os.path.expanduser(pattern)))):
                    lines += [*_flatten(Path(included), base, depth + 1), block]
        else:
            block = line if keyword.lower() in ("host", "match") else block
            lines.append(line)
    return lines


class _Host:
    """The user's SSH settings for a target of the form `[user@]host[:port]`."""

    def __init__(self, target: str, user: str | None = None, port: int | None = None) -> None:
        named_user, _, address = target.removeprefix("ssh://").rpartition("@")
        parts = re.fullmatch(r"\[(.+)\](?::(\d+))?", address) or re.fullmatch(r"([^:]+):(\d+)", address)
        self.alias = parts[1] if parts else address
        if parts and parts[2]:
            port = port or int(parts[2])
        user = user or named_user
        self.settings: Settings = _read_settings(self.alias, user, port)
        self.name = self.get("hostname") or self.alias
        self.port = port or int(self.get("port"))
        self.user = user or self.get("user") or getpass.getuser()

    def get(self, keyword: str) -> str:
        """Return a setting's first value, or an empty string if it is unset or `none`."""
        value = self.settings.get(keyword, [_DEFAULTS.get(keyword, "")])[0]
        return "" if value.lower() == "none" else value

    def expand(self, text: str) -> str:
        """Replace OpenSSH's tokens, such as %h, in a setting's value."""
        local_host = socket.gethostname()
        tokens = {
            "%": "%",
            "d": Path.home(),
            "h": self.name,
            "i": os.getuid(),
            "k": self.get("hostkeyalias") or self.alias,
            "L": local_host.partition(".")[0],
            "l": local_host,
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
        """The key files that the user has configured. If there are none, ssh lists its defaults, which are dropped."""
        named = self.paths("identityfile")
        return [] if set(USUAL_KEYS) <= set(named) else named

    @property
    def agent(self) -> str | None:
        if self.settings.get("identityagent", ["SSH_AUTH_SOCK"])[0] == "SSH_AUTH_SOCK":
            return "$SSH_AUTH_SOCK"
        return os.path.expanduser(self.get("identityagent")) or None

    @property
    def known_hosts(self) -> list[str]:
        listed = f"{self.get('userknownhostsfile')} {self.get('globalknownhostsfile')}"
        # ssh prints the paths unquoted, so only a space before the start of another path separates two.
        return [path.strip('"') for path in re.split(r' (?="?[/~])', listed.strip())]


def resolve(target: str, ssh: SSH, before: Sequence[str] = (), depth: int = 0) -> Hop:
    """Return the hop for `target`, with its chain of jump hosts. `ssh` is the cluster file's section.

    For a jump host, `depth` counts the hops from it to the login node, and `before` holds the hosts that come before it
    in the ProxyJump list that named it.
    """
    if depth > 8:
        raise ClusterError(f"The ProxyJump settings of {ssh.host} form a loop.")
    is_login_node = depth == 0
    host = _Host(target, ssh.user, ssh.port) if is_login_node else _Host(target)
    jumps = before or list(filter(None, host.expand(host.get("proxyjump")).split(",")))
    if jumps == [target]:  # `Host *` sends the jump host through itself.
        jumps = []
    known_hosts = [ssh.known_hosts] if ssh.known_hosts else []
    if not (known_hosts and is_login_node):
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
        jump=resolve(jumps[-1], ssh, jumps[:-1], depth + 1) if jumps else None,
    )
