"""What model plugins share: options, connections, the rate limit, retries, errors and prices.

A plugin subclasses `ProviderClient`, and supplies its wire format and its SDK.
"""

from jianmu_core.providers.client import Exchange, ProviderClient
from jianmu_core.providers.content import Json, new_call_id, parts_of, text_of, to_json, tool_call
from jianmu_core.providers.costs import Tokens
from jianmu_core.providers.failures import AttemptError
from jianmu_core.providers.schemas import object_schema, resolved
from jianmu_core.providers.sharing import RateLimit

__all__ = [
    "AttemptError",
    "Exchange",
    "Json",
    "ProviderClient",
    "RateLimit",
    "Tokens",
    "new_call_id",
    "object_schema",
    "parts_of",
    "resolved",
    "text_of",
    "to_json",
    "tool_call",
]
