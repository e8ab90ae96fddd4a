"""This module derives a point's id and prompt salt from what the point measures.

The planner and a running search both create points, and must give the same point the same id. A `load` here is a stored
load: a mapping as a recipe spells it, without the fields that have their default.
"""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Optional

HASH_LENGTH = 10
"""The number of hex digits of a digest that an id contains."""
WAVES = 10
"""The default number of requests for each concurrent stream, in a load that does not set its length."""
MIN_REQUESTS_AT_A_RATE = 100
"""The minimum number of requests in a load that sets a rate but no length."""
_TRACE_WARMUP, _RATE_WARMUP = 16, 4
"""The default number of warm-up requests for a trace, and for a load at a rate."""


def digest_of(data: Any) -> str:
    """Return the SHA-256 of JSON data. The order of keys does not affect the result."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def slug(name: str, limit: int = 40) -> str:
    """Return a form of `name` that is safe as a file name, a job name and a shell word."""
    name = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:limit].rstrip("-.") or "bench"


def stored_concurrency(load: Mapping[str, Any]) -> int:
    """Return the concurrency of a stored load, which holds it as a list of one, and leaves the default out."""
    concurrency: int = load.get("concurrency", [1])[0]
    return concurrency


def _is_steady_rate(load: dict[str, Any]) -> bool:
    return "rate" in load and load.get("window") == "steady"


def default_requests(load: dict[str, Any]) -> Optional[int]:
    """Return the default number of measured requests, or None if time or latency decides the load's length."""
    if "duration" in load or "trace" in load or _is_steady_rate(load):
        return None
    turns = load.get("turns", 1)
    requests: int = math.ceil(WAVES / turns) * turns * stored_concurrency(load)
    return requests


def default_warmup(load: dict[str, Any]) -> int:
    """Return the default minimum number of warm-up requests. A steady load at a rate adds more as it runs."""
    if "trace" in load:
        return _TRACE_WARMUP
    if _is_steady_rate(load):
        return min(stored_concurrency(load), _RATE_WARMUP)
    return stored_concurrency(load)


def default_counts_at_rate(rate: float) -> dict[str, int]:
    """Return the default sizes of a `window: whole` load at a rate: a minute of arrivals, and at least 100 requests."""
    return {"requests": max(MIN_REQUESTS_AT_A_RATE, math.ceil(60 * rate)), "warmup": _RATE_WARMUP}


def request_counts(load: dict[str, Any]) -> tuple[Optional[int], int]:
    """Return the number of measured requests and the number of warm-up requests of a stored load."""
    return load.get("requests", default_requests(load)), load.get("warmup", default_warmup(load))


def point_digest(servers: str, load: dict[str, Any], requests: Optional[int], warmup: int) -> str:
    """Return the digest that identifies a point. `servers` is the digest of its deployment."""
    # A data set is identified by the hash of its content, which the load also holds, and not by its path.
    without_paths = {name: value for name, value in load.items() if name not in ("prompts", "trace")}
    return digest_of([servers, {**without_paths, "requests": requests, "warmup": warmup}])


def prompt_salt(load: dict[str, Any], requests: Optional[int], warmup: int) -> str:
    """Return the salt from which a load's prompts are generated.

    A search's trial learns its length only as it runs, so its load has a `salt` field that replaces the sizes.
    """
    concurrency = stored_concurrency(load)
    if "salt" in load:
        return digest_of([load["salt"], concurrency])[:12]
    sizes = {"concurrency": concurrency, "requests": requests, "warmup": warmup}
    without_paths = {name: value for name, value in load.items() if name != "trace"} | {"prompts": None}
    return digest_of([without_paths, sizes])[:12]


def id_ending(point: str) -> str:
    """Return the end of an id, such as `c16-784a505cfb`. Narrow tables show it, and it selects the point."""
    return "-".join(point.split("-")[-2:])


def search_id(series: str, digest: str) -> str:
    return f"{slug(series)}-search-{digest[:HASH_LENGTH]}"


def point_id(series: str, concurrency: int, digest: str) -> str:
    return f"{slug(series)}-c{concurrency}-{digest[:HASH_LENGTH]}"
