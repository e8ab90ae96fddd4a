"""Generate JSON Schemas, with which editors complete and check recipes and cluster files."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from slurm_bench.spec.base import DEFAULT_KIND
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


class _QuietGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # An empty `args` needs no default.

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """Describe a model without the list of its fields, since each field has a description of its own."""
        return {**super().model_schema(schema), "description": inspect.cleandoc(vars(schema["cls"])["__doc__"])}


def _allow_short_forms(node: Any, kinds: dict[str, dict[str, Any]]) -> Any:
    """Return a schema that also allows what the loader allows: `mori` for `{kind: mori}`, and null for a mapping.

    `kinds` holds the schemas of the models that are chosen by their `kind`, keyed by the model's name.
    """
    if isinstance(node, list):
        return [_allow_short_forms(item, kinds) for item in node]
    if not isinstance(node, dict):
        return node
    result = {key: _allow_short_forms(value, kinds) for key, value in node.items()}
    options = [kinds.get(option.get("$ref", "").rpartition("/")[2]) for option in result.get("anyOf", ())]
    need_only_kind = [option for option in options if option and option["required"] in ([], ["kind"])]
    if need_only_kind:
        result["anyOf"].append({"enum": [option["properties"]["kind"]["const"] for option in need_only_kind]})
    if result.get("type") == "object" and "properties" not in result:
        result["type"] = ["object", "null"]
    return result


def json_schema(what: str | None = None) -> dict[str, Any]:
    """Return the schema of a "recipe" or of a "cluster" file. With None, return one that accepts either."""
    if what is None:
        parts = {name: json_schema(name) for name in ("recipe", "cluster")}
        shared = {name: body for part in parts.values() for name, body in part.pop("$defs").items()}
        either = [{key: value for key, value in part.items() if key != "$schema"} for part in parts.values()]
        return {"$schema": _DIALECT, "title": "A slurm-bench recipe or cluster file", "$defs": shared, "anyOf": either}
    schema = (Benchmark if what == "recipe" else ClusterSpec).model_json_schema(schema_generator=_QuietGenerator)
    models = schema["$defs"]
    kinds = {name: body for name, body in models.items() if "const" in body.get("properties", {}).get("kind", {})}
    for body in kinds.values():
        is_implied = body["properties"]["kind"]["const"] == DEFAULT_KIND
        body["required"] = [] if is_implied else ["kind", *body.get("required", ())]
    if what == "recipe":
        schema["properties"]["profile"]["anyOf"].append({"$ref": "#/$defs/Profile/properties/kind"})
    document = {"$schema": _DIALECT, **_allow_short_forms(schema, kinds), "title": f"A slurm-bench {what}"}
    return _allow_extends(document) if what == "recipe" else document


def _allow_extends(schema: dict[str, Any]) -> dict[str, Any]:
    """Add `extends` to a recipe's schema.

    A recipe that extends another may omit any field, so only its top-level field names are checked.
    """
    names: dict[str, Any] = {name: {} for name in schema["properties"]}
    extends = {"type": ["string", "array"], "description": "A recipe to lay this one over, or a list of them."}
    standalone = {key: schema.pop(key) for key in ("properties", "required")}
    return {**schema, "properties": {**names, "extends": extends}, "if": {"required": ["extends"]}, "else": standalone}
