"""The settings of the ReAct loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jianmu_core import check_count


@dataclass(frozen=True, slots=True)
class ReActConfig:
    """A turn that passes one of the limits ends in FAILURE, with the limit's name."""

    max_iterations: int = 15
    """Model calls in one turn."""
    max_errors: int = 5
    """Responses in a row that achieve nothing: every call fails, or the answer is invalid."""
    max_repeats: int = 3
    """Responses in a row that send the very same messages."""
    take_mail: bool | None = None
    """Whether to take waiting mail before each model call. By default it does, unless the tree
    has a `WaitMessage` to do that."""
    stream: bool = True
    """Whether text is published as `model_delta` events, if the client can stream."""
    context_builder: Any = None
    """A builder or its name, in place of the team's."""

    def __post_init__(self) -> None:
        for name in ("max_iterations", "max_errors", "max_repeats"):
            check_count(name, getattr(self, name))
