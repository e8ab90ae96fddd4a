"""Verify an SSH host's key or certificate against the known_hosts files."""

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

_CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"


class _Entry(NamedTuple):
    kind: str
    key: str
    file: str


def _matches_host(patterns: str, name: str) -> bool:
    """Return whether the host field of a known_hosts line, hashed or a list of patterns, matches a name."""
    if patterns.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        except (ValueError, AssertionError):
            return False
    hits = [p for p in patterns.lower().split(",") if fnmatchcase(name.lower(), p.lstrip("!").replace("[", "[[]"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


class KnownHosts:
    """The keys, certificate authorities and revocations that the known_hosts files hold for one host."""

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
            # As in OpenSSH, an authority for a host that is named without a port is trusted on every port.
            if _matches_host(hosts, self._hop.key_name) or _matches_host(hosts, self._principal):
                self._authorities.append(entry)
        elif marker is None and _matches_host(hosts, self._hop.key_name):
            self._keys.append(entry)

    @property
    def _principal(self) -> str:
        return self._hop.key_alias or self._hop.host

    def preferred_key_types(self, kinds: Sequence[str]) -> list[str]:
        """Return the key types to ask the host for, starting with the types that known_hosts can verify."""
        known = {entry.kind for entry in self._keys}
        plain = sorted(kinds, key=lambda kind: ("ssh-rsa" if "rsa" in kind else kind) not in known)
        certified = [kind + _CERTIFICATE_SUFFIX for kind in plain] if self._authorities else []
        return [*certified, *plain]

    def check(self, key: paramiko.PKey) -> None:
        """Raise `ClusterError`, with the fix, unless the host's key or certificate is trusted."""
        hop = self._hop
        if key.get_base64() in self._revoked:
            raise ClusterError(f"The host key of {hop.key_name} is revoked in known_hosts: {key.fingerprint}.")
        if any(key.get_base64() == entry.key for entry in self._keys):
            return
        if key.public_blob and self._authorities:
            if problem := self._certificate_problem(key.public_blob):
                raise ClusterError(f"The host certificate of {hop.key_name} {problem}.\n  Ask the site about it.")
            return
        if self._keys:
            file = self._keys[0].file
            remove = shlex.join(["ssh-keygen", "-R", hop.key_name, "-f", file])
            raise ClusterError(
                f"The host key of {hop.key_name} has changed: it is now {key.fingerprint}, and {file} has another.\n"
                f"  If the site confirms the new key, run `{remove}`, then connect once with ssh."
            )
        file_option = f"UserKnownHostsFile={hop.known_hosts[0]}"
        connect = shlex.join(["ssh", "-p", str(hop.port), "-o", file_option, f"{hop.user}@{hop.alias}"])
        raise ClusterError(
            f"The host key of {hop.key_name} is unknown: {key.fingerprint} is not in known_hosts.\n"
            f"  Run `{connect}` once, and accept the key if the site confirms it."
        )

    def _certificate_problem(self, blob: paramiko.pkey.PublicBlob) -> str | None:
        """Return why a host certificate is not trusted, as the end of a sentence, or None if it is trusted."""
        line = blob.key_type.encode() + b" " + base64.b64encode(blob.key_blob)
        try:
            certificate = serialization.load_ssh_public_identity(line)
            assert isinstance(certificate, serialization.SSHCertificate)
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return "is not properly signed"
        signer = certificate.signature_key()
        signer_line = signer.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        trusted = {entry.key for entry in self._authorities} - self._revoked
        if signer_line.split()[1].decode() not in trusted:
            return "is signed by an authority that known_hosts does not trust for it"
        if certificate.type != serialization.SSHCertificateType.HOST or certificate.critical_options:
            return "is not a plain host certificate"
        if not certificate.valid_after <= time.time() < certificate.valid_before:
            return "has expired, or is not yet valid"
        names = b",".join(certificate.valid_principals).decode(errors="replace")
        return f"is for {names}" if names and not _matches_host(names, self._principal) else None
