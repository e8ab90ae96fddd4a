"""The user's SSH settings for one host, as `ssh -G` prints them."""

from __future__ import annotations

import glob
import os
import pwd
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import paramiko

from slurm_bench.common import shell
from slurm_bench.errors import ClusterError

Settings = dict[str, list[str]]
"""By keyword, in lower case. Tokens such as %h may still stand in a value."""
_SYSTEM = Path("/etc/ssh/ssh_config")


def look_up(alias: str, user: str | None, port: int | None) -> Settings:
    if not shutil.which("ssh"):
        return _without_openssh(alias)
    options = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    settings: Settings = {}
    for line in _ask_openssh([*options, "--", alias]).splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword, []).append(value)
    return settings


def _ask_openssh(arguments: list[str]) -> str:
    home, account_home = Path.home(), _account_home()
    if home == account_home:
        return _dump(arguments)
    # ssh goes by the account's home, and all our other files by $HOME.
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(f'Include "{home}/.ssh/config"\nInclude {_SYSTEM}\n')
        config.flush()
        printed = _dump(["-F", config.name, *arguments])
    return printed.replace(f" {account_home}/.ssh/known_hosts", " ~/.ssh/known_hosts")


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return Path.home()


def _dump(arguments: list[str]) -> str:
    done = shell.run(["ssh", "-G", *arguments], 30)
    if done.code:
        raise ClusterError(f"ssh cannot read its settings for {arguments[-1]}: {done.complaint}")
    return done.out


def _without_openssh(alias: str) -> Settings:
    """paramiko reads the common part of the format."""
    own = Path.home() / ".ssh"
    try:
        lines = [*_flatten(own / "config", own), "Host *", *_flatten(_SYSTEM, _SYSTEM.parent)]
        found = paramiko.SSHConfig.from_text("\n".join(lines)).lookup(alias)
    except (paramiko.SSHException, ValueError) as error:
        raise ClusterError(f"{own / 'config'} cannot be read without OpenSSH: {error}. Install `ssh`.") from None
    return {keyword: [value] if isinstance(value, str) else value for keyword, value in found.items() if value}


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
