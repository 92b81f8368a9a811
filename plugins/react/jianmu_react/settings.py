"""The plugin's section of `jianmu.yaml`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pydantic

from jianmu_core.config import Section, check_section


class ReactSettings(Section):
    """The options of the team's `PromptRuntime`."""

    max_tokens: pydantic.PositiveInt | None = None
    max_result_tokens: pydantic.PositiveInt | None = None


def checked(config: Mapping[str, Any]) -> dict[str, int]:
    """The options that *config* sets."""
    return check_section(ReactSettings, config, "plugins", "react").model_dump(exclude_none=True)
