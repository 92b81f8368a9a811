"""Reading Agent Skills: folders with a `SKILL.md` (https://agentskills.io/specification)."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jianmu_core import ConfigError, unknown_name

FILE_NAME = "SKILL.md"
MAX_FILE_BYTES = 1024 * 1024
_MAX_NAME = 64
_MAX_DESCRIPTION = 1024

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+([^\s\"'|>].*(?:\n[ \t]+\S.*)*)", re.MULTILINE)

logger = logging.getLogger("jianmu")

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Skill:
    """Instructions for one kind of job, and the folder of files that they refer to."""

    name: str
    description: str
    instructions: str
    folder: Path | None = None
    compatibility: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    output: Any = None
    """A pydantic model for the answer of a `SkillNode` that has only this skill."""
    output_key: str | None = None
    """The state key for that answer."""


def load_skill(path: StrPath, *, output: Any = None, output_key: str | None = None) -> Skill:
    """Read a `SKILL.md`, or the one in the folder at *path*."""
    file = _skill_file(Path(path))
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than the limit of 1 MB.")
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"The skill {file} cannot be read: {error.strerror}.") from None
    if (parts := _FRONT_MATTER.match(text)) is None:
        raise ConfigError(f"{file} must begin with a name and a description between two --- lines.")
    fields = _parse(parts[1], file)
    folder = file.absolute().parent
    name = _text(fields, "name", file) or folder.name
    description = _text(fields, "description", file)
    if not description:
        raise ConfigError(f"{file} has no description, so a model cannot tell when to use it.")
    _warn_of_departures(name, description, file)
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    return Skill(
        name,
        description,
        parts[2].strip(),
        folder.resolve(),
        _text(fields, "compatibility", file),
        metadata,
        output,
        output_key or _text(metadata, "output_key", file) or None,
    )


def _skill_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = (each for each in sorted(path.iterdir()) if each.name.lower() == FILE_NAME.lower())
    return next(files, path / FILE_NAME)


def _parse(front_matter: str, file: Path) -> dict[str, Any]:
    import yaml

    # The base loader builds only text, lists and mappings, so `name: 2048` stays text.
    try:
        fields = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        try:
            fields = yaml.load(_PLAIN_VALUE.sub(_quoted, front_matter), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError):
            mark = getattr(error, "problem_mark", None)
            place = f", line {mark.line + 2}" if mark else ""
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            raise ConfigError(f"{file}{place}: the front matter is not YAML: {problem}.") from None
        logger.warning("%s is not valid YAML. Put quotes round a value that has a colon.", file)
    if not isinstance(fields, dict):
        raise ConfigError(f"The front matter of {file} must have the keys name and description.")
    return fields


def _quoted(entry: re.Match[str]) -> str:
    return f"{entry[1]}: {json.dumps(' '.join(entry[2].split()), ensure_ascii=False)}"


def _text(fields: dict[str, Any], key: str, file: Path) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise ConfigError(f"In {file}, {key} must be text. Put it in quotes.")
    return value.strip()


def _warn_of_departures(name: str, description: str, file: Path) -> None:
    """Skills written for other programs often bend these rules, and still work."""
    words = name.split("-")
    if len(name) > _MAX_NAME or name != name.lower() or not all(map(str.isalnum, words)):
        logger.warning("%s: a name is up to 64 lower-case letters, digits and hyphens.", file)
    elif name != file.absolute().parent.name:
        logger.warning("%s: the name %r is not that of its folder.", file, name)
    if len(description) > _MAX_DESCRIPTION:
        logger.warning("%s: the description is longer than 1,024 characters.", file)


def find_skills(folder: StrPath, enabled: Iterable[str] | None = None) -> list[Skill]:
    """The skills in *folder*'s subfolders: all of them, or those that are *enabled*."""
    root = Path(folder)
    if not root.is_dir():
        raise ConfigError(f"The skills folder {root} does not exist.")
    places = [root] if _skill_file(root).is_file() else sorted(root.iterdir())
    places = [each for each in places if each.is_dir() and _skill_file(each).is_file()]
    if enabled is None:
        if not places:
            raise ConfigError(f"{root} has no skill. Each is a subfolder with a {FILE_NAME}.")
        return list(map(load_skill, places))
    by_folder = {place.name: place for place in places}
    return [
        load_skill(by_folder[name]) if name in by_folder else _by_declared_name(name, places)
        for name in dict.fromkeys(enabled)
    ]


def _by_declared_name(name: str, places: list[Path]) -> Skill:
    for place in places:
        try:
            skill = load_skill(place)
        except ConfigError as error:
            logger.warning("%s", error)
            continue
        if skill.name == name:
            return skill
    raise unknown_name("skill", name, (place.name for place in places))
