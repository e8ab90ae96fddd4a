"""A data set in the one spelling that is hashed and stored, so that line ends and key order change no point's id."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from slurm_bench.common import files
from slurm_bench.errors import InputError
from slurm_bench.run.datasets.prompts import PromptReader
from slurm_bench.run.datasets.reading import Survey, records
from slurm_bench.run.datasets.traces import BAILIAN_BLOCK_SIZE, TraceReader, is_bailian
from slurm_bench.spec.load import PointLoad

_SPELLING = json.JSONEncoder(sort_keys=True)


class Origin(NamedTuple):
    """A file, and all of a load that decides how it is read."""

    path: Path
    block_size: int | None
    """For a trace."""
    is_chat: bool
    has_osl: bool
    time_unit: str | None

    @classmethod
    def of(cls, path: Path, load: PointLoad) -> Origin:
        return cls(path, load.block_size if load.trace else None, load.api == "chat", bool(load.osl), load.time_unit)

    def reader(self) -> PromptReader | TraceReader:
        return (
            TraceReader(self.block_size, self.time_unit)
            if self.block_size
            else PromptReader(self.is_chat, self.has_osl)
        )


def _pieces(path: Path, reader: PromptReader | TraceReader) -> Iterator[bytes]:
    survey = reader.survey
    for line, record in records(path, reader.tables):
        try:
            request = reader.read(record, line)
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}.") from None
        if request is None:
            survey.left_out += 1
            continue
        yield b"\n" * bool(survey.requests) + _SPELLING.encode(request).encode()
        survey.requests += 1
    if not survey.requests:
        raise InputError(f"{path}: the file holds no {reader.what}.")
    try:
        if isinstance(reader, TraceReader):
            reader.finish()
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def block_size_of(trace: Path) -> int | None:
    """The block size that the trace's format has, if that is not the default."""
    first = next(records(trace, tables=True), (0, None))[1]
    return BAILIAN_BLOCK_SIZE if is_bailian(first) else None


@dataclass(frozen=True)
class DataSet:
    origin: Origin
    digest: str
    survey: Survey

    def write(self, path: Path) -> None:
        content = hashlib.sha256()
        with files.replacing(path) as file:
            for piece in _pieces(self.origin.path, self.origin.reader()):
                content.update(piece)
                file.write(piece)
            if content.hexdigest() != self.digest:
                raise InputError(f"{self.origin.path} changed while it was read. Run the command again.")


def read(origin: Origin) -> DataSet:
    try:
        state = origin.path.stat()
    except OSError as error:
        raise InputError(f"{origin.path}: cannot be read: {error.strerror}.") from None
    return _read(origin, (state.st_ino, state.st_size, state.st_ctime_ns))


@lru_cache(maxsize=64)
def _read(origin: Origin, version: object) -> DataSet:
    """One submission may plan several times."""
    reader, content = origin.reader(), hashlib.sha256()
    for piece in _pieces(origin.path, reader):
        content.update(piece)
    return DataSet(origin, content.hexdigest(), reader.survey)
