"""A point's id is made from what it measures, wherever the point is made."""

import hashlib
import json
import re
import unicodedata
from typing import Any, Optional

HASH_LENGTH = 10


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def slug(name: str, limit: int = 40) -> str:
    """A name that is safe as a file name, a job name and a shell word."""
    name = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:limit].rstrip("-.") or "bench"


def point_digest(servers: str, load: dict[str, Any], requests: Optional[int], warmup: int) -> str:
    """`servers` is the deployment's digest, and `load` is as a recipe holds it, without its defaults."""
    counted = {**load, "requests": requests, "warmup": warmup}
    counted.pop("prompts", None)  # The content counts, by its hash, and not where the file lies.
    return digest_of([servers, counted])


def point_id(series: str, concurrency: int, digest: str) -> str:
    return f"{slug(series)}-c{concurrency}-{digest[:HASH_LENGTH]}"
