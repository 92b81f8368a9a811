"""The names that cross between Jianmu and MCP."""

from __future__ import annotations

import hashlib
import json
import re

IDEMPOTENCY_KEY = "jianmu/idempotencyKey"
"""The entry of a request's `_meta` that is the same for every attempt at one call."""

# The strictest of the providers' rules: 64 of these characters, and no digit or dash first.
_MAX_LENGTH = 64
_PLAIN_SERVER = re.compile(r"[A-Za-z][A-Za-z0-9-]*(_[A-Za-z0-9-]+)*")
_PLAIN_TOOL = re.compile(r"[A-Za-z0-9_-]+")
_DIGEST = re.compile(r"_[0-9a-f]{8}\Z")


def tool_name(server: str, tool: str) -> str:
    """`SERVER__TOOL`, or where that is illegal or ambiguous, a likeness of it with a digest.

    It depends on nothing else, so adding a server or a tool never renames another. It always
    holds `__`, which no built-in's name does.
    """
    name = f"{server}__{tool}"
    is_plain = _PLAIN_SERVER.fullmatch(server) and _PLAIN_TOOL.fullmatch(tool)
    if is_plain and len(name) <= _MAX_LENGTH and not _DIGEST.search(name):
        return name
    digest = hashlib.sha256(json.dumps([server, tool]).encode()).hexdigest()[:8]
    prefix = legal_name(server)[:20]
    likeness = f"{prefix if prefix[:1].isalpha() else f'mcp_{prefix}'}__{legal_name(tool)}"
    return f"{likeness[: _MAX_LENGTH - 9]}_{digest}"


def legal_name(text: str) -> str:
    """*text* with each run of characters that providers refuse replaced by `_`."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:_MAX_LENGTH]
