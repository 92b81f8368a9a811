"""Tool schemas in the dialects of Chat Completions servers.

What a model is shown only guides it. Its arguments are checked against the original schema.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from jianmu_core.providers import Json, object_schema, resolved, to_json

_ONE_RULE = ("items", "additionalProperties")
_RULES_IN_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_RULES_BY_NAME = ("properties", "$defs", "definitions")
_SIMPLE_KEYWORDS = frozenset(
    {"type", "description", "nullable", "enum", "default", "pattern", "anyOf", "items"}
    | {"properties", "required", "minimum", "maximum"}
    | {"minItems", "maxItems", "minLength", "maxLength"}
)
_MOST_INLINED = 200
"""References that each point twice to the next would otherwise double the size at each level."""


def adapted(schema: Json, simple: bool) -> Json:
    """*schema* as the server takes it. Treat the result as read-only."""
    return _adapted(to_json(schema), simple)


@functools.lru_cache(maxsize=1024)
def _adapted(text: str, simple: bool) -> Json:
    schema = json.loads(text)
    top = object_schema(schema)
    result: Json = _with_items(_simplified(top, schema, (), itertools.count()) if simple else top)
    return result


def _with_items(rule: Any) -> Any:
    """OpenAI refuses an array with no `items`, which is how a tuple is written."""
    if not isinstance(rule, dict):
        return rule
    rule = _map_rules(rule, _with_items)
    kind = rule.get("type")
    if "array" in (kind if isinstance(kind, list) else [kind]):
        rule.setdefault("items", {})
    return rule


def _simplified(rule: Any, root: Json, inside: tuple[str, ...], inlined: Iterator[int]) -> Json:
    """The OpenAPI subset: no references, and no keywords beyond the common ones."""
    if not isinstance(rule, dict):
        return {}
    if "$ref" in rule:
        if rule["$ref"] in inside or next(inlined) >= _MOST_INLINED:
            return {"type": "object"}
        return _simplified(resolved(rule, root), root, (*inside, rule["$ref"]), inlined)
    if len(rule.get("allOf", ())) == 1:
        beside = {key: rule[key] for key in rule if key != "allOf"}
        return {**_simplified(rule["allOf"][0], root, inside, inlined), **_kept(beside)}
    return _map_rules(_kept(rule), lambda inner: _simplified(inner, root, inside, inlined))


def _kept(rule: Json) -> Json:
    rule = dict(rule)
    if "oneOf" in rule:
        rule["anyOf"] = rule["oneOf"]
    if "const" in rule:
        rule["enum"] = [rule["const"]]
    if isinstance(rule.get("type"), list):
        rule["anyOf"] = [{"type": kind} for kind in rule.pop("type")]
    if "prefixItems" in rule:
        rule["items"] = {"anyOf": rule["prefixItems"]}
    if not all(isinstance(value, str) for value in rule.get("enum", ())):
        note = f"One of {to_json(rule.pop('enum'))}."
        rule["description"] = f"{rule.get('description', '')} {note}".lstrip()
    return {key: value for key, value in rule.items() if key in _SIMPLE_KEYWORDS}


def _map_rules(rule: Json, change: Any) -> Json:
    """A copy of *rule* with *change* applied to the rules directly inside it."""
    changed = dict(rule)
    for key, value in rule.items():
        if key in _ONE_RULE:
            changed[key] = change(value)
        elif key in _RULES_IN_A_LIST:
            changed[key] = [change(each) for each in value]
        elif key in _RULES_BY_NAME:
            changed[key] = {name: change(each) for name, each in value.items()}
    return changed
