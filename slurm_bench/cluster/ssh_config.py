"""Where an SSH host is and whom to trust there, from the cluster file, ~/.ssh/config and known_hosts."""

from __future__ import annotations

import getpass
import glob
import os
import re
import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import paramiko

from slurm_bench.errors import ClusterError
from slurm_bench.spec.cluster import SSH


@dataclass(frozen=True)
class Hop:
    alias: str
    host: str
    port: int
    user: str
    identities: tuple[str, ...]
    certificates: tuple[str, ...]
    identities_only: bool
    known_hosts: tuple[str, ...]
    key_name: str
    """The host's name in known_hosts."""
    proxy_command: str | None
    jump: Hop | None

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + (f":{self.port}" if self.port != 22 else "")


def _flatten(path: Path, base: Path, depth: int = 0) -> list[str]:
    """The file's lines with each Include in place, which paramiko does not do."""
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


def resolve(ssh: SSH) -> Hop:
    own, system = Path.home() / ".ssh", Path("/etc/ssh")
    try:
        lines = [*_flatten(own / "config", own), "Host *", *_flatten(system / "ssh_config", system)]
        return _hop(paramiko.SSHConfig.from_text("\n".join(lines)), ssh.host, ssh, [], 0)
    except (paramiko.SSHException, ValueError) as error:
        raise ClusterError(f"{own / 'config'} cannot be read: {error}") from None


def _hop(config: paramiko.SSHConfig, target: str, ssh: SSH, before: list[str], depth: int) -> Hop:
    if depth > 8:
        raise ValueError("its ProxyJump settings form a loop")
    user, _, address = target.removeprefix("ssh://").rpartition("@")
    alias, _, port = address.partition(":") if address.count(":") == 1 else (address, "", "")
    found, last = config.lookup(alias), depth == 0
    number = (ssh.port if last else None) or int(port or found.get("port", "22"))
    jumps = before or [jump for jump in found.get("proxyjump", "none").split(",") if jump.lower() != "none"]
    if jumps == [target]:  # `Host *` sends the jump host through itself.
        jumps = []
    files = [ssh.known_hosts] if ssh.known_hosts else []
    if not (files and last):
        files += shlex.split(found.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2"))
        files += shlex.split(found.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"))
    identities = [*filter(None, [ssh.identity_file]), *found.get("identityfile", ())]
    host = found["hostname"]
    return Hop(
        alias=alias,
        host=host,
        port=number,
        user=(ssh.user if last else None) or user or found.get("user") or getpass.getuser(),
        identities=tuple(map(os.path.expanduser, identities)),
        certificates=tuple(map(os.path.expanduser, filter(None, [found.get("certificatefile")]))),
        identities_only=found.get("identitiesonly", "no").lower() == "yes",
        known_hosts=tuple(map(os.path.expanduser, files)),
        key_name=found.get("hostkeyalias") or (host if number == 22 else f"[{host}]:{number}"),
        proxy_command=found.get("proxycommand"),
        jump=_hop(config, jumps[-1], ssh, jumps[:-1], depth + 1) if jumps else None,
    )


def _names_host(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        except (ValueError, AssertionError):
            return False
    hits = [p for p in patterns.lower().split(",") if fnmatchcase(name.lower(), p.lstrip("!").replace("[", "[[]"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def known_keys(hop: Hop) -> list[tuple[str, str, str]]:
    """The (type, key, file) entries for this host, without those that are revoked."""
    entries, revoked = [], set()
    for file in hop.known_hosts:
        try:
            rows = [line.split() for line in Path(file).read_text(encoding="utf-8-sig", errors="replace").splitlines()]
        except OSError:
            continue
        revoked |= {row[3] for row in rows if len(row) > 3 and row[0] == "@revoked"}
        entries += [
            (r[1], r[2], file) for r in rows if len(r) > 2 and r[0][0] not in "#@" and _names_host(r[0], hop.key_name)
        ]
    return [entry for entry in entries if entry[1] not in revoked]


def check_host_key(hop: Hop, key: paramiko.PKey) -> None:
    known = known_keys(hop)
    if any(key.get_base64() == entry[1] for entry in known):
        return
    if known:
        remove = shlex.join(["ssh-keygen", "-R", hop.key_name, "-f", known[0][2]])
        raise ClusterError(
            f"The host key of {hop.key_name} has changed: it is now {key.fingerprint}, and {known[0][2]} has another.\n"
            f"  If the site confirms the new key, run `{remove}`, then connect once with ssh."
        )
    connect = shlex.join(
        ["ssh", "-p", str(hop.port), "-o", f"UserKnownHostsFile={hop.known_hosts[0]}", f"{hop.user}@{hop.alias}"]
    )
    raise ClusterError(
        f"The host key of {hop.key_name} is unknown: {key.fingerprint} is not in known_hosts.\n"
        f"  Run `{connect}` once, and accept the key if the site confirms it."
    )
