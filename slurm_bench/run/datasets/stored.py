"""Convert a data set to the canonical form that is hashed and stored.

Line endings and key order thus do not change the id of a point that uses the data set.
"""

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
from slurm_bench.run.datasets.reading import Survey, read_records
from slurm_bench.run.datasets.traces import BAILIAN_BLOCK_SIZE, TraceReader, is_bailian
from slurm_bench.spec.load import PointLoad

_ENCODER = json.JSONEncoder(sort_keys=True)


class Origin(NamedTuple):
    """A data set's file, and the settings of a load that decide how the file is read."""

    path: Path
    block_size: int | None
    """The number of tokens that each prefix hash of a trace covers. None for a prompt file."""
    is_chat: bool
    has_osl: bool
    time_unit: str | None

    def reader(self) -> PromptReader | TraceReader:
        if self.block_size:
            return TraceReader(self.block_size, self.time_unit)
        return PromptReader(self.is_chat, self.has_osl)


def _canonical_lines(path: Path, reader: PromptReader | TraceReader) -> Iterator[bytes]:
    """Yield the stored form of a data set, one request at a time. The last line has no newline."""
    survey = reader.survey
    for line, record in read_records(path, reader.accepts_csv):
        try:
            request = reader.read(record, line)
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}.") from None
        if request is None:
            survey.left_out += 1
            continue
        separator = b"\n" if survey.requests else b""
        yield separator + _ENCODER.encode(request).encode()
        survey.requests += 1
    if not survey.requests:
        raise InputError(f"{path}: the file holds no {reader.item_name}.")
    try:
        if isinstance(reader, TraceReader):
            reader.check_time_unit()
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def detect_block_size(trace: Path) -> int | None:
    """Return the block size of the trace's format, or None if the format has the default size."""
    first = next(read_records(trace, accepts_csv=True), (0, None))[1]
    return BAILIAN_BLOCK_SIZE if is_bailian(first) else None


@dataclass(frozen=True)
class DataSet:
    """A data set that has been read and hashed. Its requests are not kept in memory."""

    origin: Origin
    digest: str
    survey: Survey

    def write(self, path: Path) -> None:
        """Read the original file again, and write its canonical form to `path`. Raise `InputError` if it changed."""
        content = hashlib.sha256()
        with files.replacing(path) as file:
            for piece in _canonical_lines(self.origin.path, self.origin.reader()):
                content.update(piece)
                file.write(piece)
            if content.hexdigest() != self.digest:
                raise InputError(f"{self.origin.path} changed while it was read. Run the command again.")


def read(path: Path, load: PointLoad) -> DataSet:
    """Read and hash the prompts or the trace of a load. Raise `InputError` if the file is unreadable or malformed."""
    try:
        stat = path.stat()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    origin = Origin(path, load.block_size if load.trace else None, load.api == "chat", bool(load.osl), load.time_unit)
    return _read_cached(origin, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _read_cached(origin: Origin, version: object) -> DataSet:
    """Read a data set once for each `version` of its file, because one submission may be planned several times."""
    reader, content = origin.reader(), hashlib.sha256()
    for piece in _canonical_lines(origin.path, reader):
        content.update(piece)
    return DataSet(origin, content.hexdigest(), reader.survey)
