"""Files that other machines read while they are written."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from slurm_bench.contract import events, wire

T = TypeVar("T")
_caller: Callable[[Callable[[], Any]], Any] | None = None


def access_through(caller: Callable[[Callable[[], Any]], Any]) -> None:
    """Have this process's reads and writes made by `caller`. A job waits for its disk that way; a command does not."""
    global _caller
    _caller = caller


def access(work: Callable[[], T]) -> T:
    """Make a call to the disk. It must be safe to repeat, as in a job it is repeated until the disk works again."""
    done: T = _caller(work) if _caller else work()
    return done


def exists(path: Path) -> bool:
    """Unlike `Path.exists` in newer Pythons, this does not take a failing disk for a missing file."""
    try:
        access(path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def remove(path: Path) -> None:
    access(lambda: path.unlink(missing_ok=True))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole, by rename, or not at all."""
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
    def attempt() -> None:
        with replacing(path) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    access(attempt)


def json_bytes(data: Any) -> bytes:
    """Indented for people, unless it is so large that only programs will read it: indenting is ten times slower."""
    compact = json.dumps(data)
    return (compact if len(compact) > 300_000 else json.dumps(data, indent=1)).encode() + b"\n"


def valid_json(data: Any, indent: int | None) -> str:
    """With null for NaN and the infinities, which JSON cannot hold."""
    try:
        return json.dumps(data, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, data: Any, durable: bool = False) -> None:
    write_bytes(path, json_bytes(data), durable)


def read_json(path: Path) -> Any:
    """The file's content, or None if it is missing or damaged."""
    try:
        return json.loads(access(path.read_bytes))
    except (OSError, ValueError):
        return None


def write(path: Path, record: Any, durable: bool = False) -> None:
    """One of the contract's dataclasses, or a list of them."""
    write_json(path, wire.encode(record), durable)


def read(kind: type[T], path: Path) -> T | None:
    """None if the file is missing or damaged."""
    try:
        return wire.decode(kind, json.loads(access(path.read_bytes)))
    except (OSError, ValueError):
        return None


def read_events(path: Path) -> list[events.Event]:
    return events.read(read_lines(path))


def append_line(path: Path, record: Any) -> None:
    start = ""

    def attempt() -> None:
        nonlocal start
        with open(path, "a", encoding="utf-8") as file:
            line, start = start + json.dumps(record) + "\n", "\n"  # A failed write may leave part of a line.
            file.write(line)

    access(attempt)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole records of a JSONL file that may be missing, or end in the middle of a line."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                yield record


def sha256(path: Path) -> str:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            content.update(data)
    return content.hexdigest()


def make_folder(path: Path) -> Path:
    """Like `mkdir -p`, but no level is writable by others, whatever the umask."""
    if not access(path.is_dir):
        make_folder(path.parent)
        access(lambda: path.mkdir(0o755, exist_ok=True))
    return path
