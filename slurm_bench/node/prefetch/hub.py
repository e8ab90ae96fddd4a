"""Download a model into the Hugging Face cache, in the layout of huggingface_hub, which the cluster may not have."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import http.client
import json
import os
import re
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from slurm_bench.common import disk, files, locks
from slurm_bench.common.faults import Fault
from slurm_bench.contract import secret_references
from slurm_bench.contract.prefetch import COMMIT, Weights

T = TypeVar("T")

_LOOKUP_TIMEOUT_S = 5
"""The socket timeout for looking up a revision."""
_DOWNLOAD_TIMEOUT_S = 60
"""The socket timeout for downloading a file."""
_PAUSES_S = (1, 2, 4, 8, 15, 30, 60)
"""The pauses between tries that make no progress, unless the server names its own. Then the request is given up."""
_LONGEST_PAUSE_S = 600
_CHECKSUM_TRIES = 3
_RANGE_BYTES = 10 * 10**9
"""The most that one request asks for. The host of large files may refuse to send over 50 GB at once."""
_NETWORK_ERRORS = (OSError, http.client.HTTPException)
_DISK_ERRORS = (errno.EIO, errno.ESTALE)
_OTHER_FORMATS = re.compile(r"^(original|metal|onnx)/|\.(h5|msgpack|ot|onnx|tflite)$")
"""Files for other frameworks, which are never downloaded."""
_OTHER_WEIGHTS = re.compile(r"(^|/)(pytorch_model[^/]*\.bin|consolidated[^/]*\.pth?)$|\.gguf$")
"""Weight files that are skipped if the repository also has safetensors."""


class Unreachable(Exception):
    """Hugging Face could not be reached, or its response could not be read."""


class Busy(Unreachable):
    """Hugging Face has limited the rate of requests, or has reported an error of its own."""


def _requested_pause_s(error: BaseException) -> int | None:
    """Return how long the server asked to be left alone, in the response that caused this error."""
    headers = getattr(error.__cause__ if isinstance(error, Busy) else error, "headers", None) or {}
    limit = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    seconds = limit[1] if limit else headers.get("Retry-After", "").strip()
    return min(int(seconds) + 1, _LONGEST_PAUSE_S) if seconds.isdigit() else None


def _retrying(work: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Call `work` until it succeeds. Only the tries that take `progress` no further than before are counted."""
    pauses, furthest = iter(_PAUSES_S), progress()
    while True:
        try:
            return disk.retrying(work, lambda error: error.errno in _DISK_ERRORS)
        except (*_NETWORK_ERRORS, Busy) as error:
            if (reached := progress()) > furthest:
                pauses, furthest = iter(_PAUSES_S), reached
            pause_s = next(pauses, None)
            if pause_s is None or getattr(error, "errno", None) in (*disk.NO_SPACE, errno.EACCES, errno.EROFS):
                raise
            time.sleep(_requested_pause_s(error) or pause_s)


class Snapshot(NamedTuple):
    """A commit of a repository, and the names of its files that an engine reads."""

    commit: str
    names: list[str]
    reference: str | None = None
    """The branch or tag that points to this commit now."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows redirects without passing the token to another host, such as the one that stores large files."""

    def redirect_request(self, req: Any, *rest: Any, **named: Any) -> Any:
        redirected = super().redirect_request(req, *rest, **named)
        if redirected:
            redirected.method = req.get_method()
            if redirected.host != req.host:
                redirected.remove_header("Authorization")
        return redirected

    def http_error_302(self, req: Any, fp: Any, code: int, msg: str, headers: Any) -> Any:
        """Do not follow a HEAD request for a large file, since only the redirect has the file's hash and size."""
        if req.get_method() == "HEAD" and "X-Linked-Size" in headers:
            return fp
        return super().http_error_302(req, fp, code, msg, headers)

    http_error_307 = http_error_302


class Repository:
    """A model on Hugging Face and its folder in the cache. `env` gives the cache's path, the token and any proxy."""

    def __init__(self, weights: Weights, env: Mapping[str, str]) -> None:
        self._weights = weights
        env = {**env, **secret_references.fill_variables(weights.env, env)}
        self.offline = env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
        default_home = Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
        hf_home = Path(env.get("HF_HOME") or default_home).expanduser()
        hub = Path(env.get("HF_HUB_CACHE") or hf_home / "hub").expanduser()
        self.folder = hub / f"models--{weights.repository.replace('/', '--')}"
        self._endpoint = env.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        token_files = (hf_home / "token", default_home / "token")
        saved = (file.read_text().strip() for file in token_files if os.access(file, os.R_OK))
        self._token = env.get("HF_TOKEN") or env.get(f"{secret_references.CARRIER_PREFIX}HF_TOKEN") or next(saved, None)
        self._opener = urllib.request.build_opener(_Redirects, urllib.request.ProxyHandler(self._proxies(env)))

    def _proxies(self, env: Mapping[str, str]) -> dict[str, str]:
        proxies = {name.lower()[:-6]: value for name, value in sorted(env.items()) if name.lower().endswith("_proxy")}
        host = urllib.parse.urlsplit(self._endpoint).netloc
        return {} if urllib.request.proxy_bypass_environment(host, proxies) else proxies  # type: ignore[attr-defined]

    @property
    def is_writable(self) -> bool:
        return os.access(next(filter(os.path.exists, (self.folder, *self.folder.parents))), os.W_OK)

    @property
    def is_cached(self) -> bool:
        revision = self._weights.revision
        return any((self.folder / kind / revision).exists() for kind in ("refs", "snapshots"))

    @property
    def known_commit(self) -> str | None:
        """The revision itself if it is a commit, or else the cached commit of that branch or tag."""
        revision = self._weights.revision
        return revision if COMMIT.fullmatch(revision) else self.cached_commit(revision)

    def cached_commit(self, reference: str) -> str | None:
        """Return the commit that the cache holds for a branch or tag, or None."""
        with contextlib.suppress(OSError):
            commit = (self.folder / "refs" / reference).read_text().strip()
            return commit if commit and (self.folder / "snapshots" / commit).is_dir() else None
        return None

    def commit_on_hub(self) -> str | None:
        """Return the revision's current commit, or None if HF_HUB_OFFLINE is set or the lookup fails."""
        with contextlib.suppress(Unreachable, Fault):
            return None if self.offline else self.look_up().commit
        return None

    def commit_to_load(self) -> str | None:
        """Return the commit that an engine would load now. Like the engine, fall back on the cache."""
        if COMMIT.fullmatch(self._weights.revision):
            return self._weights.revision
        return self.commit_on_hub() or self.known_commit

    def _open(self, path: str, method: str = "GET", span: str = "", timeout: float = _DOWNLOAD_TIMEOUT_S) -> Any:
        request = urllib.request.Request(f"{self._endpoint}/{path}", method=method)
        if self._token:
            request.add_header("Authorization", f"Bearer {self._token}")
        if span:
            request.add_header("Range", f"bytes={span}")
        try:
            return self._opener.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            if error.code not in (401, 403, 404):
                raise
            raise Fault(
                "model",
                f"Hugging Face has no {self._weights.repository} at {self._weights.revision}, or it is gated "
                f"(HTTP {error.code}).",
                hint="Correct its name, or export HF_TOKEN and list it in the cluster's secrets.",
            ) from None

    def look_up(self) -> Snapshot:
        """Return the revision's commit and the files that an engine reads, without other formats of the weights.

        Raise `Unreachable` if Hugging Face does not respond, and a `Fault` if the model is missing or gated.
        """
        branch = self._weights.pinned_from
        if branch and (snapshot := self._look_up(branch)).commit == self._weights.revision:
            return snapshot  # The cache then also gets the branch's ref, by which clients find the tokenizer.
        return self._look_up(self._weights.revision)

    def look_up_patiently(self) -> Snapshot:
        """Do as `look_up` does, but wait while Hugging Face is busy."""
        return _retrying(self.look_up)

    def _look_up(self, reference: str) -> Snapshot:
        path = f"api/models/{self._weights.repository}/revision/{urllib.parse.quote(reference, safe='')}"
        try:
            with self._open(path, timeout=_LOOKUP_TIMEOUT_S) as response:
                info = json.load(response)
            commit, names = info["sha"], [file["rfilename"] for file in info["siblings"]]
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
            if isinstance(error, urllib.error.HTTPError) and (error.code == 429 or error.code >= 500):
                raise Busy(f"{self._endpoint} is busy (HTTP {error.code})") from error
            raise Unreachable(f"{self._endpoint} cannot be reached ({getattr(error, 'reason', error)})") from None
        if not commit.isalnum() or any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in names):
            raise Fault("model", f"{self._endpoint} lists files of {self._weights.repository} that lie outside it.")
        names = [name for name in names if not _OTHER_FORMATS.search(name)]
        if any(name.endswith(".safetensors") for name in names):
            names = [name for name in names if not _OTHER_WEIGHTS.search(name)]
        return Snapshot(commit, names, reference if reference != commit else None)

    def read(self, name: str, most_bytes: int) -> bytes:
        """Return the beginning of one of the revision's files. Raise as `look_up` does."""
        revision = urllib.parse.quote(self._weights.revision, safe="")
        return self._get(f"{self._weights.repository}/resolve/{revision}/{urllib.parse.quote(name)}", most_bytes)

    def file_sizes(self) -> dict[str, int]:
        """Return the revision's files, each with its size, or 0 if that is not given. Raise as `look_up` does."""
        revision = urllib.parse.quote(self._weights.revision, safe="")
        listing = self._get(f"api/models/{self._weights.repository}/revision/{revision}?blobs=true", 1 << 26)
        try:
            return {str(file["rfilename"]): int(file.get("size") or 0) for file in json.loads(listing)["siblings"]}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Unreachable(f"{self._endpoint} has sent no list of files") from None

    def size_of(self, name: str) -> int | None:
        """Return a file's size from its headers, or None if that fails."""
        revision = urllib.parse.quote(self._weights.revision, safe="")
        with contextlib.suppress(*_NETWORK_ERRORS, Fault):
            return self._describe(f"{self._weights.repository}/resolve/{revision}/{urllib.parse.quote(name)}")[1]
        return None

    def _get(self, path: str, most_bytes: int) -> bytes:
        try:
            with self._open(path, timeout=_LOOKUP_TIMEOUT_S) as response:
                return bytes(response.read(most_bytes))
        except _NETWORK_ERRORS as error:
            raise Unreachable(f"{self._endpoint} cannot be reached ({getattr(error, 'reason', error)})") from None

    def missing_files(self, snapshot: Snapshot) -> list[str]:
        return [name for name in snapshot.names if not (self.folder / "snapshots" / snapshot.commit / name).exists()]

    def download(self, snapshot: Snapshot) -> None:
        with locks.locked(files.make_folder(self.folder) / ".slurm-bench.lock"), ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: self._download(snapshot.commit, name), self.missing_files(snapshot)))
            if snapshot.reference:  # The ref is written last, because it marks the download as complete.
                reference = self.folder / "refs" / snapshot.reference
                files.write_bytes(files.make_folder(reference.parent) / reference.name, snapshot.commit.encode())

    def _download(self, commit: str, name: str) -> None:
        path = f"{self._weights.repository}/resolve/{commit}/{urllib.parse.quote(name)}"
        try:
            etag, size = _retrying(lambda: self._describe(path))
            blob = files.make_folder(self.folder / "blobs") / etag
            if not blob.exists():
                # The name is part of the path, because two files with the same content may be downloaded in parallel.
                partial = blob.with_name(f"{etag}.{hashlib.sha256(name.encode()).hexdigest()[:8]}.incomplete")
                self._receive_checked(path, partial, size, etag)
                _retrying(lambda: os.replace(partial, blob))
            _retrying(lambda: self._link(commit, name, blob))
        except _NETWORK_ERRORS as error:
            if getattr(error, "errno", None) in disk.NO_SPACE:
                raise
            headline = f"{name} of {self._weights.repository} could not be downloaded: {error}."
            hint = "Run the command again: the download goes on from where it stopped."
            raise Fault("model", headline, hint=hint) from None

    def _link(self, commit: str, name: str, blob: Path) -> None:
        link = self.folder / "snapshots" / commit / name
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(blob, files.make_folder(link.parent)))

    def _describe(self, path: str) -> tuple[str, int | None]:
        """Return a file's blob name, which for a large file is its SHA-256, and its size."""
        with self._open(path, "HEAD") as response:
            headers = response.headers
        etag = re.sub(r"^W/|\W", "", headers.get("X-Linked-Etag") or headers.get("ETag") or "")
        size = headers.get("X-Linked-Size") or headers.get("Content-Length")
        return etag or hashlib.sha1(path.encode()).hexdigest(), int(size) if size else None

    def _receive_checked(self, path: str, partial: Path, size: int | None, etag: str) -> None:
        """Download a file to `partial`. If `etag` is a SHA-256 that the content does not have, start again."""
        for _ in range(_CHECKSUM_TRIES):
            _retrying(lambda: self._receive(path, partial, size), lambda: _size(partial))
            if not re.fullmatch(r"[0-9a-f]{64}", etag) or _retrying(lambda: files.sha256(partial)) == etag:
                return
            partial.unlink()
        raise OSError("its checksum is wrong")

    def _receive(self, path: str, partial: Path, size: int | None) -> None:
        """Download a file to `partial` range by range, resuming an earlier download if the server allows that."""
        partial.touch(0o644)
        while (start := partial.stat().st_size) != size:
            if size is None or start > size:
                start = 0
            end = min(start + _RANGE_BYTES, size or 0)
            response = self._open(path, span=f"{start}-{end - 1}" if start or end < (size or 0) else "")
            is_range = response.status == 206
            with response, partial.open("ab" if is_range and start else "wb") as file:
                shutil.copyfileobj(response, file, 1 << 20)
            if size is None:
                return
            if partial.stat().st_size not in (size, end if is_range else size):
                raise OSError("the connection closed early")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
