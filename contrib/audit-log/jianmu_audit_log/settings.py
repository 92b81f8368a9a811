"""The `audit-log` section of the configuration."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from jianmu_core import EVENT_TYPES, unknown_name
from jianmu_core.config import Section, check_section

_BOOKKEEPING = ("agent_step_completed", "agent_mailbox_continue", "mailbox_drained")
_STREAMING = ("model_delta", "model_reset")


class Settings(Section):
    """Either of `path` and `redact` can be used without the other."""

    path: Path | None = None
    skip: list[str] = pydantic.Field([*_BOOKKEEPING, *_STREAMING])
    redact: list[re.Pattern[str]] = pydantic.Field([])

    @pydantic.field_validator("skip")
    @classmethod
    def _known_events(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in EVENT_TYPES:
                raise unknown_name("event", name, EVENT_TYPES)
        return names

    @pydantic.field_validator("redact")
    @classmethod
    def _not_everywhere(cls, patterns: list[re.Pattern[str]]) -> list[re.Pattern[str]]:
        if any(pattern.search("") for pattern in patterns):
            raise ValueError("A pattern matches empty text, and so would mask every position.")
        return patterns


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Check the section, so that a mistake gets its line in `jianmu.yaml`."""
    return check_section(Settings, config, "plugins", "audit-log")
