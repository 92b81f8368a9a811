"""Checking a model's options, which arrive as text if they come from the environment."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from jianmu_core import ANYWHERE, ConfigError
from jianmu_core.providers.content import Json


def wrong_option(name: str, expected: str) -> ConfigError:
    """The error for an option, which gets its line in `jianmu.yaml`."""
    # The text leaves the value out, since it may be a secret from the environment.
    return ConfigError(f"The model option {name} must be {expected}.", (ANYWHERE, name))


def number(name: str, value: Any, least: float) -> float:
    """A finite number of at least *least*."""
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and least <= float(value) < math.inf:
            return float(value)
    raise wrong_option(name, f"a number of at least {least}")


def count(name: str, value: Any, least: int) -> int:
    """A whole number of at least *least*."""
    if not (checked := number(name, value, least)).is_integer():
        raise wrong_option(name, "a whole number")
    return int(checked)


def mapping(name: str, value: Any) -> Json:
    """A copy of a mapping, which may be absent."""
    if not isinstance(value, Mapping | None):
        raise wrong_option(name, "a mapping")
    return dict(value or {})


def flag(name: str, value: Any) -> bool:
    """True or false."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise wrong_option(name, "true or false")
    return str(value).lower() in ("true", "1")
