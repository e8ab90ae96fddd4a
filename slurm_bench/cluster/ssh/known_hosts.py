"""Whom to trust at an SSH host: its keys in known_hosts, and the authorities that may vouch for it."""

from __future__ import annotations

import base64
import shlex
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from slurm_bench.cluster.ssh.config import Hop
from slurm_bench.errors import ClusterError

_CERTIFIED = "-cert-v01@openssh.com"


class _Entry(NamedTuple):
    kind: str
    key: str
    file: str


def _names_host(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        except (ValueError, AssertionError):
            return False
    hits = [p for p in patterns.lower().split(",") if fnmatchcase(name.lower(), p.lstrip("!").replace("[", "[[]"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


class KnownHosts:
    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._keys: list[_Entry] = []
        self._authorities: list[_Entry] = []
        self._revoked: set[str] = set()
        for file in hop.known_hosts:
            try:
                lines = Path(file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
            except OSError:
                continue
            for line in lines:
                self._add(line.split(), file)

    def _add(self, words: list[str], file: str) -> None:
        marker = words.pop(0) if words and words[0].startswith(("@", "#")) else None
        if len(words) < 3:
            return
        hosts, entry = words[0], _Entry(words[1], words[2], file)
        if marker == "@revoked":
            self._revoked.add(entry.key)
        elif marker == "@cert-authority":
            # As ssh does, an authority that is named without a port vouches on every port.
            if _names_host(hosts, self._hop.key_name) or _names_host(hosts, self._principal):
                self._authorities.append(entry)
        elif marker is None and _names_host(hosts, self._hop.key_name):
            self._keys.append(entry)

    @property
    def _principal(self) -> str:
        return self._hop.key_alias or self._hop.host

    def preferred(self, kinds: Sequence[str]) -> list[str]:
        """The kinds of key to ask the host for, with those first that can be recognized."""
        known = {entry.kind for entry in self._keys}
        plain = sorted(kinds, key=lambda kind: ("ssh-rsa" if "rsa" in kind else kind) not in known)
        certified = [kind + _CERTIFIED for kind in plain] if self._authorities else []
        return [*certified, *plain]

    def check(self, key: paramiko.PKey) -> None:
        hop = self._hop
        if key.get_base64() in self._revoked:
            raise ClusterError(f"The host key of {hop.key_name} is revoked in known_hosts: {key.fingerprint}.")
        if any(key.get_base64() == entry.key for entry in self._keys):
            return
        if key.public_blob and self._authorities:
            if flaw := self._flaw_of(key.public_blob):
                raise ClusterError(f"The host certificate of {hop.key_name} {flaw}.\n  Ask the site about it.")
            return
        if self._keys:
            file = self._keys[0].file
            remove = shlex.join(["ssh-keygen", "-R", hop.key_name, "-f", file])
            raise ClusterError(
                f"The host key of {hop.key_name} has changed: it is now {key.fingerprint}, and {file} has another.\n"
                f"  If the site confirms the new key, run `{remove}`, then connect once with ssh."
            )
        connect = shlex.join(
            ["ssh", "-p", str(hop.port), "-o", f"UserKnownHostsFile={hop.known_hosts[0]}", f"{hop.user}@{hop.alias}"]
        )
        raise ClusterError(
            f"The host key of {hop.key_name} is unknown: {key.fingerprint} is not in known_hosts.\n"
            f"  Run `{connect}` once, and accept the key if the site confirms it."
        )

    def _flaw_of(self, blob: paramiko.pkey.PublicBlob) -> str | None:
        try:
            certificate = serialization.load_ssh_public_identity(
                blob.key_type.encode() + b" " + base64.b64encode(blob.key_blob)
            )
            assert isinstance(certificate, serialization.SSHCertificate)
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return "is not properly signed"
        spelled = certificate.signature_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        trusted = {entry.key for entry in self._authorities} - self._revoked
        if spelled.split()[1].decode() not in trusted:
            return "is signed by an authority that known_hosts does not trust for it"
        if certificate.type != serialization.SSHCertificateType.HOST or certificate.critical_options:
            return "is not a plain host certificate"
        if not certificate.valid_after <= time.time() < certificate.valid_before:
            return "has expired, or is not yet valid"
        names = b",".join(certificate.valid_principals).decode(errors="replace")
        return f"is for {names}" if names and not _names_host(names, self._principal) else None
