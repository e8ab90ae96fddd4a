"""Authenticate as ssh would: the agent, key files and certificates, then prompts."""

from __future__ import annotations

import contextlib
import contextvars
import getpass
import os
from collections.abc import Iterator
from pathlib import Path

import paramiko

from slurm_bench.cluster.ssh_config import Hop
from slurm_bench.errors import ClusterError
from slurm_bench.node import shell

_KEY_TYPES = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)
_passphrases: dict[str, str] = {}
"""Kept for the life of the process, so that a reconnection asks nothing."""


def _ask(prompt: str) -> str | None:
    """The user's answer, or None where nobody can be asked."""
    try:
        if getpass.getpass.__module__ == "getpass":  # Jupyter replaces it with a box in the notebook.
            if os.environ.get("SSH_ASKPASS_REQUIRE") == "force":
                raise OSError
            os.close(os.open("/dev/tty", os.O_RDWR))
        return getpass.getpass(prompt)
    except (OSError, EOFError, NotImplementedError):
        helper = os.environ.get("SSH_ASKPASS")
        done = shell.run([helper, prompt], 300) if helper else None
        return done.out.rstrip("\n") if done and done.code == 0 else None


def _load(path: str, notes: list[str]) -> paramiko.PKey | None:
    for _ in range(4):
        locked = path in _passphrases
        for kind in _KEY_TYPES:
            try:
                return kind.from_private_key_file(path, _passphrases.get(path))
            except paramiko.PasswordRequiredException:
                locked = True
            except OSError as error:
                notes.append(f"{path}: {error.strerror}")
                return None
            except (paramiko.SSHException, ValueError, IndexError, TypeError):
                continue
        answer = _ask(f"Passphrase for {path}: ") if locked else None
        if not answer:
            break
        _passphrases[path] = answer
    _passphrases.pop(path, None)
    notes.append(f"{path} needs its passphrase (use ssh-add)" if locked else f"{path} is not a private key")
    return None


def _public_part(path: str) -> str | None:
    with contextlib.suppress(OSError, IndexError, UnicodeError):
        return Path(path + ".pub").read_text().split()[1]
    return None


def _keys(hop: Hop, notes: list[str]) -> Iterator[paramiko.PKey]:
    usual = (Path.home() / ".ssh" / f"id_{kind}" for kind in ("ed25519", "ecdsa", "rsa"))
    files = list(dict.fromkeys(hop.identities)) or [str(path) for path in usual if path.exists()]
    try:
        agent = list(paramiko.Agent().get_keys())
    except (paramiko.SSHException, OSError):
        agent = []
    # Named keys go first: a server allows only a few tries, and an agent may hold many keys.
    for path in files if hop.identities else ():
        held = next((key for key in agent if key.get_base64() == _public_part(path)), None)
        if held and not _certificates(hop, path):
            agent.remove(held)
            files = [other for other in files if other != path]
            yield held
        elif not held and not (agent and not _public_part(path) and not hop.identities_only and _is_locked(path)):
            files = [other for other in files if other != path]
            yield from _from_file(hop, path, notes)
    yield from (key for key in agent if not hop.identities_only or "cert" in key.name)
    for path in files:
        yield from _from_file(hop, path, notes)


def _is_locked(path: str) -> bool:
    try:
        paramiko.Ed25519Key.from_private_key_file(path)
    except (paramiko.SSHException, OSError, ValueError, IndexError) as error:
        return isinstance(error, paramiko.PasswordRequiredException)
    return False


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


def authenticate(transport: paramiko.Transport, hop: Hop) -> None:
    notes: list[str] = []
    keys, context, tried = _keys(hop, notes), contextvars.copy_context(), 0

    def answer(title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        lead = "".join(f"{part}\n" for part in (title, instructions) if part)
        return [context.run(_ask, f"{lead}({hop}) {prompt}") or "" for prompt, _ in prompts]

    try:
        allowed = transport.auth_none(hop.user)
    except paramiko.BadAuthenticationType as refusal:
        allowed = list(refusal.allowed_types)
    prompted: set[str] = set()
    while not transport.is_authenticated() and transport.is_active():
        with contextlib.suppress(paramiko.AuthenticationException):
            if "publickey" in allowed and (key := next(keys, None)):
                tried += 1
                allowed = transport.auth_publickey(hop.user, key)  # A site may want a second factor as well.
            elif "keyboard-interactive" in set(allowed) - prompted:
                prompted.add("keyboard-interactive")
                transport.auth_timeout = 300
                allowed = transport.auth_interactive(hop.user, answer)
            elif "password" in set(allowed) - prompted and (password := _ask(f"{hop}'s password: ")):
                prompted.add("password")
                allowed = transport.auth_password(hop.user, password)
            else:
                break
    if not transport.is_authenticated():
        offered = f"{tried} key{'s' * (tried != 1)} tried" + "".join(f"; {note}" for note in notes)
        raise ClusterError(
            f"{hop} refused our authentication ({offered}).\n"
            f"  Check ssh.user and ssh.identity_file in the cluster file, and that `ssh {hop.alias}` works."
        )
