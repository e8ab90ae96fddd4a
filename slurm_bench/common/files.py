"""This module reads and writes files safely on a shared disk, where other machines may read them at any moment."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from slurm_bench.contract import events, wire

T = TypeVar("T")
_caller: Callable[[Callable[[], Any]], Any] | None = None


def access_through(caller: Callable[[Callable[[], Any]], Any]) -> None:
    """Route this process's disk calls through `caller`. A job does so to wait for its disk; the CLI does not."""
    global _caller
    _caller = caller


def access(work: Callable[[], T]) -> T:
    """Run a disk call. `work` must be safe to repeat, because a job repeats it until the disk works again."""
    return cast(T, _caller(work)) if _caller else work()


def exists(path: Path) -> bool:
    """Return whether the path exists. Unlike `Path.exists` in newer Pythons, raise the error of a failing disk."""
    try:
        access(path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def look_again(top: Path, paths: Iterable[Path]) -> None:
    """Make those of `paths` visible that another machine has created below the folder `top`.

    An NFS client remembers for up to a minute that a name is missing, unless the name's folder is listed.
    """
    listings: dict[Path, set[str]] = {}
    for path in paths:
        if os.path.exists(path):
            continue
        folder = top
        for name in path.relative_to(top).parts:
            if folder not in listings:
                listings[folder] = set()
                with contextlib.suppress(OSError):
                    listings[folder].update(os.listdir(folder))
            if name not in listings[folder]:
                break
            folder /= name


def remove(path: Path) -> None:
    access(lambda: path.unlink(missing_ok=True))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` if the `with` block succeeds."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def write_bytes(path: Path, data: bytes, durable: bool = False) -> None:
    """Write a file atomically. With `durable`, sync the data to the disk before the file appears."""

    def attempt() -> None:
        with replacing(path) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    access(attempt)


def json_bytes(data: Any) -> bytes:
    """Encode data as indented JSON. Data too large for people to read stays compact: indenting is ten times slower."""
    compact = json.dumps(data)
    return (compact if len(compact) > 300_000 else json.dumps(data, indent=1)).encode() + b"\n"


def valid_json(data: Any, indent: int | None) -> str:
    """Encode data as JSON, with null in place of NaN and the infinities, which JSON cannot hold."""
    try:
        return json.dumps(data, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, data: Any, durable: bool = False) -> None:
    write_bytes(path, json_bytes(data), durable)


def read_json(path: Path) -> Any:
    """Return the content of a JSON file, or None if the file is missing or damaged."""
    try:
        return json.loads(access(path.read_bytes))
    except (OSError, ValueError):
        return None


def write(path: Path, record: Any, durable: bool = False) -> None:
    """Write one of the contract's dataclasses, or a list of them, as JSON."""
    write_json(path, wire.encode(record), durable)


def read(kind: type[T], path: Path) -> T | None:
    """Read a JSON file as a `kind`. Return None if the file is missing or damaged."""
    try:
        return wire.decode(kind, json.loads(access(path.read_bytes)))
    except (OSError, ValueError):
        return None


def read_events(path: Path) -> list[events.Event]:
    return events.read(read_lines(path))


def append_line(path: Path, record: Any) -> None:
    """Append a record to a JSONL file."""
    prefix = ""

    def attempt() -> None:
        nonlocal prefix
        with open(path, "a", encoding="utf-8") as file:
            line = prefix + json.dumps(record) + "\n"
            prefix = "\n"  # A failed write may leave part of a line, so a retry starts on a new line.
            file.write(line)

    access(attempt)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the complete records of a JSONL file, which may be missing or may end in the middle of a line."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                yield record


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()


def make_folder(path: Path) -> Path:
    """Create a folder and its parents, and return it. Others cannot write to the new folders, whatever the umask."""
    if not access(path.is_dir):
        make_folder(path.parent)
        access(lambda: path.mkdir(0o755, exist_ok=True))
    return path
