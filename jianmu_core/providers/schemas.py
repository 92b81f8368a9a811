"""What every provider demands of a tool's JSON Schema."""

from __future__ import annotations

from typing import Any

from jianmu_core.providers.content import Json

_UNIONS = ("allOf", "anyOf", "oneOf")


def object_schema(schema: Json) -> Json:
    """A tool's schema with a plain object at its top, as providers demand.

    The result accepts all that the original does. Arguments are checked against the original.
    """
    top = {key: schema[key] for key in schema if key not in ("$ref", "enum", "not", *_UNIONS)}
    properties = dict(top.get("properties") or {})
    required = list(top.get("required") or ())
    branches = [(kind, each) for kind in _UNIONS for each in schema.get(kind, ())]
    if "$ref" in schema:
        branches.append(("allOf", {"$ref": schema["$ref"]}))
    for kind, branch in branches:
        branch = resolved(branch, schema)
        for name, rule in branch.get("properties", {}).items():
            known = properties.setdefault(name, rule)
            if known != rule and name not in schema.get("properties", ()):
                properties[name] = {"anyOf": [known, rule]}
        if kind == "allOf":
            required += [name for name in branch.get("required", ()) if name not in required]
    top.update(type="object", properties=properties)
    return {**top, "required": required} if required else top


def resolved(rule: Any, root: Json) -> Json:
    """*rule* with its `$ref` replaced by the part of *root* that it points to."""
    if not isinstance(rule, dict):
        return {}
    if "$ref" not in rule:
        return rule
    target: Any = root if rule["$ref"].startswith("#") else {}
    for step in rule["$ref"].split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    beside = {key: rule[key] for key in rule if key != "$ref"}
    return {**target, **beside} if isinstance(target, dict) else beside
