"""Authenticate as ssh would: the agent, key files and certificates, then prompts."""

from __future__ import annotations

import contextlib
import contextvars
import getpass
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko

from slurm_bench import markup
from slurm_bench.cluster.ssh.config import USUAL_KEYS, Hop
from slurm_bench.common import shell
from slurm_bench.errors import ClusterError

_KEY_TYPES = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)
_passphrases: dict[str, str] = {}
"""Kept for the life of the process, so that a reconnection asks nothing."""


def _can_prompt() -> bool:
    if getpass.getpass.__module__ != "getpass":  # Jupyter replaces it with a box in the notebook.
        return True
    if os.environ.get("SSH_ASKPASS_REQUIRE") == "force":
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True


def _ask(prompt: str) -> str | None:
    """The user's answer, or None where nobody can be asked."""
    if _can_prompt():
        with contextlib.suppress(OSError, EOFError, NotImplementedError):
            return getpass.getpass(prompt)
    if helper := os.environ.get("SSH_ASKPASS"):
        done = shell.run([helper, prompt], 300)
        return None if done.code else done.out.rstrip("\n")
    return None


def _read_key(path: str, passphrase: str | None) -> paramiko.PKey | None:
    for kind in _KEY_TYPES:
        with contextlib.suppress(paramiko.SSHException, ValueError, IndexError, TypeError):
            return kind.from_private_key_file(path, passphrase)
    return None


def _is_locked(path: str) -> bool:
    for kind in _KEY_TYPES:
        try:
            kind.from_private_key_file(path)
        except paramiko.PasswordRequiredException:
            return True
        except (paramiko.SSHException, OSError, ValueError, IndexError, TypeError):
            continue
    return False


def _unlock(path: str) -> paramiko.PKey | None:
    for _ in range(3):
        if not (passphrase := _ask(f"Passphrase for {path}: ")):
            break
        if key := _read_key(path, passphrase):
            _passphrases[path] = passphrase
            return key
    return None


def _load(path: str, notes: list[str]) -> paramiko.PKey | None:
    """Without a key, `notes` gains the reason."""
    try:
        if key := _read_key(path, _passphrases.get(path)):
            return key
    except OSError as error:
        notes.append(f"{path}: {error.strerror}")
        return None
    if not _is_locked(path):
        notes.append(f"{path} is not a private key")
    elif not (key := _unlock(path)):
        notes.append(f"{path} needs its passphrase (use ssh-add)")
    return key


def _public_part(path: str) -> str | None:
    with contextlib.suppress(OSError, IndexError, UnicodeError):
        return Path(path + ".pub").read_text().split()[1]
    return None


class _Agent(paramiko.agent.AgentSSH):
    """paramiko's own finds only the agent of SSH_AUTH_SOCK."""

    def __init__(self, path: str) -> None:
        super().__init__()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        self._connect(connection)  # type: ignore[attr-defined]


def _agent_keys(hop: Hop) -> list[paramiko.AgentKey]:
    try:
        return list(_Agent(os.path.expandvars(hop.agent)).get_keys()) if hop.agent else []
    except (paramiko.SSHException, OSError):
        return []


def _usual_files() -> list[str]:
    return list(filter(os.path.exists, map(os.path.expanduser, USUAL_KEYS)))


def _keys(hop: Hop, notes: list[str]) -> Iterator[paramiko.PKey]:
    """Named keys go first: a server allows only a few tries, and an agent may hold many keys."""
    agent = _agent_keys(hop)
    last = [] if hop.identities else _usual_files()
    for path in dict.fromkeys(hop.identities):
        # An agent such as a password manager's is told which key to use by its public file alone.
        public = _public_part(path.removesuffix(".pub"))
        held = next((key for key in agent if key.get_base64() == public), None)
        # With no public part to know it by, the agent may hold it, and then no passphrase is needed.
        may_be_held = agent and not public and not hop.identities_only
        if held and not _certificates(hop, path):
            agent.remove(held)
            yield held
        elif held or (may_be_held and _is_locked(path)):
            last.append(path)
        else:
            yield from _from_file(hop, path, notes)
    yield from (key for key in agent if not hop.identities_only or "cert" in key.name)
    for path in last:
        yield from _from_file(hop, path, notes)


def _certificates(hop: Hop, path: str) -> list[str]:
    return [file for file in (*hop.certificates, f"{path}-cert.pub") if os.path.exists(file)]


def _from_file(hop: Hop, path: str, notes: list[str]) -> Iterator[paramiko.PKey]:
    if key := _load(path, notes):
        for certificate in _certificates(hop, path):
            with contextlib.suppress(ValueError):
                key.load_certificate(certificate)
                yield key
        key.public_blob = None
        yield key


class _Login:
    """Tries each key, and each kind of prompt once. A site may want a second factor after the first."""

    def __init__(self, transport: paramiko.Transport, hop: Hop) -> None:
        self.notes: list[str] = []
        self.keys_tried = 0
        self._transport = transport
        self._hop = hop
        self._keys = _keys(hop, self.notes)
        self._prompted: set[str] = set()
        self._context = contextvars.copy_context()  # Jupyter finds the cell by it, and paramiko asks from a thread.
        try:
            self._allowed = transport.auth_none(hop.user)
        except paramiko.BadAuthenticationType as refusal:
            self._allowed = list(refusal.allowed_types)

    def try_next(self) -> bool:
        """False when nothing is left to try."""
        transport, user = self._transport, self._hop.user
        with contextlib.suppress(paramiko.AuthenticationException):
            if "publickey" in self._allowed and (key := next(self._keys, None)):
                self.keys_tried += 1
                self._allowed = transport.auth_publickey(user, key)
            elif self._may_prompt("keyboard-interactive"):
                transport.auth_timeout = 300
                self._allowed = transport.auth_interactive(user, self._answer)
            elif self._may_prompt("password") and (password := _ask(f"{self._hop}'s password: ")):
                self._allowed = transport.auth_password(user, password)
            else:
                return False
        return True

    def _may_prompt(self, method: str) -> bool:
        if method not in self._allowed or method in self._prompted:
            return False
        self._prompted.add(method)
        return True

    def _answer(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        lead = "".join(f"{part}\n" for part in (title, instructions) if part)
        return [self._context.run(_ask, f"{lead}({self._hop}) {prompt}") or "" for prompt, _ in prompts]


def authenticate(transport: paramiko.Transport, hop: Hop) -> None:
    login = _Login(transport, hop)
    while not transport.is_authenticated():
        if not transport.is_active() or not login.try_next():
            offered = "; ".join([f"{markup.count(login.keys_tried, 'key')} tried", *login.notes])
            raise ClusterError(
                f"{hop} refused our authentication ({offered}).\n"
                f"  Check ssh.user and ssh.identity_file in the cluster file, and that `ssh {hop.alias}` works."
            )
