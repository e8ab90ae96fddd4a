"""Authenticate to an SSH host as OpenSSH would: with the agent, key files and certificates, and then with prompts."""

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
"""The passphrase of each key file, kept for the life of the process so that a reconnection does not prompt again."""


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


def _prompt_secret(prompt: str) -> str | None:
    """Prompt for a secret on the terminal or with SSH_ASKPASS. Return None if neither is possible."""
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
    """Return whether a key file needs a passphrase."""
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
        if not (passphrase := _prompt_secret(f"Passphrase for {path}: ")):
            break
        if key := _read_key(path, passphrase):
            _passphrases[path] = passphrase
            return key
    return None


def _load_key(path: str, notes: list[str]) -> paramiko.PKey | None:
    """Load a private key, prompting for its passphrase if needed. On failure, append the reason to `notes`."""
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


def _public_key(path: str) -> str | None:
    """Return the base64 public key from the .pub file beside a private key."""
    with contextlib.suppress(OSError, IndexError, UnicodeError):
        return Path(path + ".pub").read_text().split()[1]
    return None


class _Agent(paramiko.agent.AgentSSH):
    """An SSH agent at a given socket. paramiko's `Agent` can only use the one in SSH_AUTH_SOCK."""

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


def _keys(hop: Hop, notes: list[str]) -> Iterator[paramiko.PKey]:
    """Yield the keys to try. Configured ones go first: a server allows few tries, and an agent may hold many keys."""
    agent = _agent_keys(hop)
    deferred_files = [] if hop.identities else list(filter(os.path.exists, map(os.path.expanduser, USUAL_KEYS)))
    for path in dict.fromkeys(hop.identities):
        # For an agent such as a password manager's, IdentityFile may name only the key's .pub file.
        public = _public_key(path.removesuffix(".pub"))
        agent_key = next((key for key in agent if key.get_base64() == public), None)
        # A key without a .pub file cannot be recognized in the agent. If the agent has it, no passphrase is needed.
        may_be_in_agent = agent and not public and not hop.identities_only
        if agent_key and not _certificates(hop, path):
            agent.remove(agent_key)
            yield agent_key
        elif agent_key or (may_be_in_agent and _is_locked(path)):
            deferred_files.append(path)
        else:
            yield from _keys_from_file(hop, path, notes)
    yield from (key for key in agent if not hop.identities_only or "cert" in key.name)
    for path in deferred_files:
        yield from _keys_from_file(hop, path, notes)


def _certificates(hop: Hop, path: str) -> list[str]:
    return [file for file in (*hop.certificates, f"{path}-cert.pub") if os.path.exists(file)]


def _keys_from_file(hop: Hop, path: str, notes: list[str]) -> Iterator[paramiko.PKey]:
    """Yield a key file's key once with each certificate that fits it, and then without one."""
    if key := _load_key(path, notes):
        for certificate in _certificates(hop, path):
            with contextlib.suppress(ValueError):
                key.load_certificate(certificate)
                yield key
        key.public_blob = None
        yield key


class _Login:
    """One login, which tries each key and each kind of prompt once. A site may want a second factor after the first."""

    def __init__(self, transport: paramiko.Transport, hop: Hop) -> None:
        self.notes: list[str] = []
        self.keys_tried = 0
        self._transport = transport
        self._hop = hop
        self._keys = _keys(hop, self.notes)
        self._prompted: set[str] = set()
        self._context = contextvars.copy_context()
        """The caller's context. paramiko prompts from another thread, and Jupyter needs this to find the cell."""
        try:
            self._allowed = transport.auth_none(hop.user)
        except paramiko.BadAuthenticationType as refusal:
            self._allowed = list(refusal.allowed_types)

    def try_next(self) -> bool:
        """Try the next key or prompt. Return False if nothing is left to try."""
        transport, user = self._transport, self._hop.user
        with contextlib.suppress(paramiko.AuthenticationException):
            if "publickey" in self._allowed and (key := next(self._keys, None)):
                self.keys_tried += 1
                self._allowed = transport.auth_publickey(user, key)
            elif self._may_prompt("keyboard-interactive"):
                transport.auth_timeout = 300
                self._allowed = transport.auth_interactive(user, self._respond_to_prompts)
            elif self._may_prompt("password") and (password := _prompt_secret(f"{self._hop}'s password: ")):
                self._allowed = transport.auth_password(user, password)
            else:
                return False
        return True

    def _may_prompt(self, method: str) -> bool:
        if method not in self._allowed or method in self._prompted:
            return False
        self._prompted.add(method)
        return True

    def _respond_to_prompts(self, title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        lead = "".join(f"{part}\n" for part in (title, instructions) if part)
        return [self._context.run(_prompt_secret, f"{lead}({self._hop}) {prompt}") or "" for prompt, _ in prompts]


def authenticate(transport: paramiko.Transport, hop: Hop) -> None:
    """Log in on a transport whose host key has been checked. Raise `ClusterError` if every method is refused."""
    login = _Login(transport, hop)
    while not transport.is_authenticated():
        if not transport.is_active() or not login.try_next():
            offered = "; ".join([f"{markup.count(login.keys_tried, 'key')} tried", *login.notes])
            raise ClusterError(
                f"{hop} refused our authentication ({offered}).\n"
                f"  Check ssh.user and ssh.identity_file in the cluster file, and that `ssh {hop.alias}` works."
            )
