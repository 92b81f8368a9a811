"""Reading a YAML file so that each mistake in it can be given its line."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import yaml

from jianmu_core.contracts.errors import ANYWHERE, ConfigError

MAX_FILE_SIZE = 4 * 1024 * 1024
_MAX_VALUES = 100_000
_MAX_NESTING = 50
_MERGE_TAG = "tag:yaml.org,2002:merge"
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_LOOK_ALIKES = {
    "\t": "a tab",
    "\u00a0": "a no-break space",
    "\u3000": "a full-width space",
    "\uff1a": "a full-width colon",
}

KeyPath = tuple[str | int, ...]


def _look_alike(mark: yaml.Mark | None) -> str:
    """Name a character, on or just above the marked line, that passes for YAML's punctuation."""
    if mark is None or mark.buffer is None:
        return ""
    nearby = "".join(mark.buffer.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    found = (name for character, name in _LOOK_ALIKES.items() if character in nearby)
    return next((f" There is {name} here or on the line above." for name in found), "")


class YamlFile:
    """A file's data, and the line of each key in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        try:
            if path.stat().st_size > MAX_FILE_SIZE:
                raise ConfigError(f"{path} is larger than {MAX_FILE_SIZE // 2**20} MB.")
            self._loader = yaml.SafeLoader(path.read_bytes())
            root = self._loader.get_single_node()
            self.data: Any = {} if root is None else self._read(root, ())
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = ", ".join(filter(None, (error.context, error.problem)))
            hint = _look_alike(error.problem_mark)
            raise ConfigError(f"{path}{line}: this is not valid YAML: {problem}.{hint}") from None
        except yaml.reader.ReaderError as error:
            raise ConfigError(f"{path} must be UTF-8 text: {error.reason}.") from None
        except RecursionError:
            raise ConfigError(f"{path} is nested more than {_MAX_NESTING} deep.") from None

    def _read(self, node: yaml.Node, path: KeyPath) -> Any:
        self._lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > _MAX_NESTING or len(self._lines) > _MAX_VALUES:
            raise ConfigError(
                f"{self.path} has more than {_MAX_VALUES:,} values, or {_MAX_NESTING} levels."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*path, at)) for at, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            # A bare date in a prompt or a name is meant as text.
            is_date = node.tag.endswith(":timestamp")
            return node.value if is_date else self._loader.construct_object(node)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                bases = self._read(value_node, (*path, "<<"))
                for base in reversed(bases if isinstance(bases, list) else [bases]):
                    merged.update(base if isinstance(base, dict) else {})
                continue
            # Keys are names, so `on` and `2024` stay as they were typed.
            key = str(key_node.value)
            self._lines[(*path, key)] = key_node.start_mark.line + 1
            if key in own:
                raise self.error((*path, key), f"The key {key!r} is given twice.")
            own[key] = self._read(value_node, (*path, key))
        return merged | own

    def expanded(self, value: Any, path: KeyPath = ()) -> Any:
        """Fill in `${NAME}` and `${NAME:-default}` from the environment. `$${` is a plain `${`."""
        if isinstance(value, dict):
            return {key: self.expanded(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expanded(item, (*path, at)) for at, item in enumerate(value)]
        if not isinstance(value, str):
            return value

        def fill(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            found = os.environ.get(name)
            if found is None and default is None:
                raise self.error(path, f"The environment variable {name} is not set.")
            return found or default or ""

        return _VARIABLE.sub(fill, value)

    def error(self, path: KeyPath, text: str) -> ConfigError:
        """An error at the line of *path*, or of the nearest key above it."""
        if path[:1] == (ANYWHERE,):
            path = next((each for each in self._lines if each[-1:] == path[-1:]), ())
        while path and path not in self._lines:
            path = path[:-1]
        line = f", line {self._lines[path]}" if path else ""
        return ConfigError(f"{self.path}{line}: {text}")
