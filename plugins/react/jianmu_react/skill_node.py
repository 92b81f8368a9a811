"""`SkillNode`: an `LLMNode` that knows skills, and the tools with which its model reads them."""

from __future__ import annotations

import functools
import html
import mimetypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from jianmu_core import ConfigError, Tool, ToolArgumentError, image_part, tool, unknown_name
from jianmu_react.node import LLMNode
from jianmu_react.skills import FILE_NAME, Skill, StrPath, find_skills, load_skill
from jianmu_react.toolbox import Toolbox, ToolSpec

_PAGE_CHARS = 20_000
_FILES_LISTED = 100
_MAX_BUNDLED_BYTES = 5 * 1024 * 1024
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_INTRODUCTIONS = {
    "summary": (
        "You have these skills. When a job fits one, call load_skill for its instructions before "
        "you begin. read_skill_file reads the files that they mention."
    ),
    "full": (
        "You have these skills. When a job fits one, follow its instructions. read_skill_file "
        "reads the files that they mention."
    ),
}


@dataclass(frozen=True)
class SkillNodeConfig:
    """Which skills a node has. They are read when this is made, so share it among agents."""

    skills_dir: StrPath | None = None
    """A folder with a subfolder for each skill."""
    enabled_skills: Sequence[str] | None = None
    """The skills of `skills_dir` to use. By default, all."""
    skill_files: Sequence[StrPath | Skill] = ()
    """Further skills, each the path of a `SKILL.md` or a `Skill`."""
    skill_prompt_mode: Literal["summary", "full"] = "summary"
    """Whether the system prompt has only each description, or the instructions too."""

    def __post_init__(self) -> None:
        if self.skill_prompt_mode not in _INTRODUCTIONS:
            raise unknown_name("skill prompt mode", self.skill_prompt_mode, _INTRODUCTIONS)
        if isinstance(self.enabled_skills, str) or isinstance(self.skill_files, str | Path):
            raise ConfigError("enabled_skills and skill_files are lists, even of one skill.")
        _ = self.skills

    @functools.cached_property
    def skills(self) -> dict[str, Skill]:
        """The skills, by name."""
        loaded = [
            each if isinstance(each, Skill) else load_skill(each) for each in self.skill_files
        ]
        named = [skill.name for skill in loaded]
        wanted = self.enabled_skills
        wanted = None if wanted is None else [name for name in wanted if name not in named]
        if self.skills_dir is not None:
            loaded = [*find_skills(self.skills_dir, wanted), *loaded]
        elif wanted:
            raise unknown_name("skill", wanted[0], named, "There is no skills_dir.")
        skills: dict[str, Skill] = {}
        for skill in loaded:
            if (first := skills.setdefault(skill.name, skill)) != skill:
                raise ConfigError(
                    f"Two skills are named {skill.name!r}: in {first.folder} and {skill.folder}."
                )
        return skills

    @functools.cached_property
    def tools(self) -> list[Tool]:
        """`read_skill_file`, and in summary mode `load_skill`."""
        if not self.skills:
            return []
        read = tool(self._read_file, name="read_skill_file", retry_safe=True)
        if self.skill_prompt_mode == "full":
            return [read]
        return [tool(self._load, name="load_skill", retry_safe=True), read]

    def describe(self, sandbox: Any = None) -> str:
        """The skills' part of a system prompt. Their folders are mounted in *sandbox*."""
        if not self.skills:
            return ""
        lines = [_INTRODUCTIONS[self.skill_prompt_mode]]
        for skill in self.skills.values():
            lines += [f'<skill name="{html.escape(skill.name)}">', skill.description]
            if skill.compatibility:
                lines.append(f"It needs: {skill.compatibility}")
            if sandbox is not None and skill.folder is not None:
                place = sandbox.mount_skill(skill.name, skill.folder)
                lines.append(f"Commands find its files and scripts, read-only, in {place}")
            if self.skill_prompt_mode == "full":
                lines += ["", skill.instructions]
            lines.append("</skill>")
        return "\n".join(lines)

    def _skill(self, name: str) -> Skill:
        if name not in self.skills:
            raise unknown_name("skill", name, self.skills)
        return self.skills[name]

    def _load(self, name: str) -> str:
        """Read a skill's instructions, and list its files.

        Args:
            name: The skill's name.
        """
        skill = self._skill(name)
        files = _listing(skill)
        return skill.instructions + (f"\n\nFiles of this skill: {files}" if files else "")

    def _read_file(self, name: str, path: str, offset: int = 0) -> Any:
        """Read a text file or an image that comes with a skill.

        Args:
            name: The skill's name.
            path: The file's path inside the skill's folder, such as references/api.md.
            offset: The character at which to go on reading a long file.
        """
        file = _bundled(self._skill(name), path)
        if file.stat().st_size > _MAX_BUNDLED_BYTES:
            raise ToolArgumentError(f"{path} is larger than the limit of 5 MB.")
        if (media_type := mimetypes.guess_type(file)[0]) in _IMAGE_TYPES:
            return [image_part(file.read_bytes(), media_type)]
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ToolArgumentError(f"{path} is neither UTF-8 text nor an image.") from None
        # A page of Chinese has four times the tokens, and must not be cut in its turn.
        start = max(offset, 0)
        end = start + (_PAGE_CHARS if text.isascii() else _PAGE_CHARS // 4)
        more = f"\n[The file goes on. Read the rest with offset={end}.]" if end < len(text) else ""
        return text[start:end] + more


def _bundled(skill: Skill, path: str) -> Path:
    """Resolving comes first, so that neither `..` nor a link leads out of the folder."""
    if skill.folder is not None:
        folder = skill.folder.resolve()
        file = (folder / path).resolve()
        if file.is_relative_to(folder) and file.is_file() and not _is_hidden(file, folder):
            return file
    files = _listing(skill) or "none"
    raise ToolArgumentError(f"Skill {skill.name!r} has no file {path!r}. Its files: {files}.")


def _is_hidden(file: Path, folder: Path) -> bool:
    """A `.env` or a `.git` beside a skill is not part of it."""
    return any(part.startswith(".") for part in file.relative_to(folder).parts)


def _listing(skill: Skill) -> str:
    names = sorted(islice(_files(skill.folder), _FILES_LISTED + 1)) if skill.folder else []
    return ", ".join(names[:_FILES_LISTED]) + (" and more" if len(names) > _FILES_LISTED else "")


def _files(folder: Path) -> Iterator[str]:
    for file in folder.rglob("*"):
        inside = file.is_file() and file.resolve().is_relative_to(folder.resolve())
        if inside and not _is_hidden(file, folder) and file != folder / FILE_NAME:
            yield file.relative_to(folder).as_posix()


NO_SKILLS = SkillNodeConfig()


class SkillNode(LLMNode):
    """An `LLMNode` with skills. With just one, that skill's output and key are its defaults.

    A ready `Toolbox` is used as it is, so it must include `skills.tools`.
    """

    inherits_output = True

    def __init__(
        self,
        name: str | None = None,
        *,
        skills: SkillNodeConfig = NO_SKILLS,
        tools: Iterable[ToolSpec] | Toolbox = (),
        **options: Any,
    ) -> None:
        if self.inherits_output and len(skills.skills) == 1:
            (only,) = skills.skills.values()
            options = {"output": only.output, "output_key": only.output_key, **options}
        if skills.skills and not isinstance(tools, Toolbox):
            tools = [*tools, *skills.tools]
        super().__init__(name, tools=tools, **options)
        self.skills = skills

    def build_system_prompt(self) -> str:
        parts = (super().build_system_prompt(), self.skills.describe(self.ctx.sandbox))
        return "\n\n".join(filter(None, parts))
