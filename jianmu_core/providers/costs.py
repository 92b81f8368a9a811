"""What a reply used, and what that costs."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

from jianmu_core import ANYWHERE, ConfigError, ModelResponse, Usage, unknown_name
from jianmu_core.providers.content import text_of, to_json
from jianmu_core.providers.options import mapping, number, wrong_option

_PRICES = ("input", "output", "cached_input", "cache_write")


@dataclass(slots=True)
class Tokens:
    """What a reply says it used. `input` includes the cached tokens, read or written."""

    input: int
    output: int
    cached_input: int = 0
    cache_write: int = 0


def price_list(given: Any) -> dict[str, float]:
    """Check the option `prices`. Cached tokens cost as much as others unless it says otherwise."""
    prices = mapping("prices", given)
    for name in prices.keys() - _PRICES:
        raise ConfigError(str(unknown_name("price", name, _PRICES)), (ANYWHERE, name))
    if not {"input", "output"} <= prices.keys():
        raise wrong_option("prices", "an input and an output price, each for a million tokens")
    return {name: number(name, prices.get(name, prices["input"]), 0) for name in _PRICES}


def priced(tokens: Tokens, prices: dict[str, float] | None) -> Usage:
    """The usage, with its cost if *prices* are known."""
    if prices is None:
        return Usage(tokens.input, tokens.output)
    counts = dataclasses.asdict(tokens)
    counts["input"] -= tokens.cached_input + tokens.cache_write
    cost = sum(counts[name] * price for name, price in prices.items()) / 1e6
    return Usage(tokens.input, tokens.output, cost)


def estimated(payload: bytes, response: ModelResponse) -> Tokens:
    """A server that reports no usage must still spend a budget: four bytes to a token."""
    without_images = re.sub(rb"[A-Za-z0-9+/]{4000,}", b"", payload)
    written = text_of(response.content) + "".join(to_json(c.arguments) for c in response.tool_calls)
    return Tokens(math.ceil(len(without_images) / 4), math.ceil(len(written) / 4))
