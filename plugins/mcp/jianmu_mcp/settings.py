"""Reading the servers: from a mapping, an `mcpServers` document, or a JSON file that holds one."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from jianmu_core import ConfigError
from jianmu_core.config import Section, check_section

MAX_FILE_SIZE = 16 * 2**20

# Other programs' names for our settings, and their settings that mean nothing here.
_FOREIGN_NAMES = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "transportType": "type",
    "includeTools": "tools",
    "excludeTools": "exclude",
    "disabledTools": "exclude",
}
_FOREIGN_KEYS = ("alwaysAllow", "autoApprove", "description", "enabled", "name", "trust")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^}]*))?\}")
_ONLY_FOR_COMMANDS = ("args", "env", "inherit_env", "cwd")
# Editors allow comments and trailing commas. Strings are matched so that they are passed over.
_STRING = r'("(?:[^"\\]|\\.?)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")

logger = logging.getLogger("jianmu.mcp")


def _as_text(value: Any) -> Any:
    """YAML reads `8080` and `true` as values, where a command line means text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _as_patterns(value: Any) -> Any:
    if isinstance(value, bool):
        return ["*"] if value else []
    return [value] if isinstance(value, str) else value


def _as_words(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_transport(value: Any) -> Any:
    return "http" if re.fullmatch(r"streamable[-_]?http", str(value), re.I) else value


Text = Annotated[str, pydantic.BeforeValidator(_as_text)]
Patterns = Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_patterns)]
Transport = Annotated[Literal["stdio", "http", "sse"], pydantic.BeforeValidator(_as_transport)]


class ServerSettings(Section):
    """One server: a `command` to start, or a `url` to reach."""

    command: Annotated[tuple[Text, ...], pydantic.BeforeValidator(_as_words)] = ()
    args: tuple[Text, ...] = ()
    env: dict[str, Text] = pydantic.Field({}, repr=False)
    inherit_env: list[str] | None = None
    cwd: Path | None = None

    url: str | None = pydantic.Field(None, repr=False)
    headers: dict[str, Text] = pydantic.Field({}, repr=False)

    type: Transport | None = None
    disabled: bool = False
    timeout: float = pydantic.Field(120, gt=0)
    connect_timeout: float = pydantic.Field(60, gt=0)
    tools: Patterns = ("*",)
    exclude: Patterns = ()
    needs_approval: Patterns = ()
    retry_safe: Patterns = ()

    @pydantic.model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("Give either a command or a url.")
        if self.url and not re.match(r"https?://[^/\s]", self.url, re.I):
            raise ValueError("The url must start with http:// or https://.")
        if self.type is not None and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"The type {self.type} takes a {'command' if self.url else 'url'}.")
        for key in _ONLY_FOR_COMMANDS if self.url else ("headers",):
            if getattr(self, key):
                raise ValueError(
                    f"A server with a {'url' if self.url else 'command'} has no {key}."
                )
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w-]+:[ -~]*", f"{name}:{value.strip()}", re.ASCII):
                raise ValueError(f"The header {name!r} must be one line of ASCII.")
        return self

    @property
    def uses_sse(self) -> bool:
        """Other programs' files name the older transport only by the end of its URL."""
        path = (self.url or "").partition("?")[0].rstrip("/")
        return self.type == "sse" or (self.type is None and path.endswith("/sse"))

    def offers(self, tool_name: str) -> bool:
        """Whether agents get the server's tool of this name."""
        return matches(tool_name, self.tools) and not matches(tool_name, self.exclude)


class PluginSection(Section):
    """`plugins.mcp`, where the runtime puts its `mcp` option."""

    servers: Any = None


def matches(tool_name: str, patterns: tuple[str, ...]) -> bool:
    """Whether any of the patterns, such as `read_*`, fits the name."""
    return any(fnmatchcase(tool_name, pattern) for pattern in patterns)


def read_servers(given: Any, base: Path) -> dict[str, ServerSettings]:
    """The enabled servers by name. A file's path is relative to *base*."""
    if not isinstance(given, str | os.PathLike):
        return _servers(given, None)
    path = base / Path(given).expanduser()
    try:
        return _servers(_read_json(path), base)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}", ("mcp",)) from None


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise ConfigError(f"It is larger than {MAX_FILE_SIZE // 2**20} MB.")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        for extra in (_COMMENT, _TRAILING_COMMA):
            # Blanks keep the lines and columns that an error gives.
            text = extra.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
        return json.loads(text)
    except OSError as error:
        raise ConfigError(f"It cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"It is not valid JSON: {error}.") from None


def _servers(document: Any, file_base: Path | None) -> dict[str, ServerSettings]:
    key = _servers_key(document)
    path = ("mcp", key) if key else ("mcp",)
    entries = document[key] if key else document
    if not isinstance(entries, Mapping):
        raise ConfigError("The MCP servers must be a mapping from names to settings.", path)
    servers = {}
    for name, entry in entries.items():
        if not (isinstance(name, str) and name):
            raise ConfigError(f"An MCP server's name must be text, not {name!r}.", path)
        if isinstance(entry, Mapping):
            if entry.get("disabled") is True or (key and entry.get("enabled") is False):
                continue
            entry = _translated(name, entry) if key else entry
        if file_base is not None:
            entry = _expanded(entry, file_base)
        settings = check_section(ServerSettings, entry, *path, name)
        if not settings.disabled:
            servers[name] = settings
    return servers


def _servers_key(document: Any) -> str | None:
    """Where another program's document keeps its servers, if this is one."""
    if not isinstance(document, Mapping):
        return None
    if "mcpServers" in document:
        return "mcpServers"
    inner = document.get("servers")
    return (
        "servers" if isinstance(inner, Mapping) and not inner.keys() & {"command", "url"} else None
    )


def _translated(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    usable = set(ServerSettings.model_fields)
    if not entry.get("command"):
        usable.difference_update(_ONLY_FOR_COMMANDS)
    ours = {}
    for key, value in entry.items():
        if value is None or key in _FOREIGN_KEYS:
            continue
        if (our_key := _FOREIGN_NAMES.get(key, key)) in usable:
            ours[our_key] = value
        else:
            logger.warning("Jianmu does not use the setting %r of MCP server %r.", key, name)
    return ours


def _expanded(value: Any, base: Path) -> Any:
    """Fill in variables as editors do. `jianmu.yaml` has had its own filled in already."""
    if isinstance(value, dict):
        return {key: _expanded(item, base) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, base) for item in value]
    if not isinstance(value, str):
        return value
    known = {"workspaceFolder": str(base), "userHome": str(Path.home()), **os.environ}

    def fill(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name.startswith("input:"):
            raise ConfigError(f"Jianmu cannot prompt for {match[0]}. Use ${{env:NAME}} instead.")
        if name not in known and default is None:
            raise ConfigError(f"The environment variable {name} is not set.")
        return known.get(name) or default or ""

    return _VARIABLE.sub(fill, value)
