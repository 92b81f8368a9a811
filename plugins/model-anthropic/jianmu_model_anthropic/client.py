"""The client for the Messages API."""

from __future__ import annotations

import re
from typing import Any

from jianmu_core import ModelRequest, ModelResponse
from jianmu_core.providers import AttemptError, Json, ProviderClient
from jianmu_model_anthropic.replies import MessagesExchange
from jianmu_model_anthropic.requests import conversation_of, tool_choice_of, tools_of

DEFAULT_MAX_TOKENS = 16_384
"""The API demands a limit, and thinking counts against it."""


class AnthropicClient(ProviderClient):
    """A model at Anthropic, or at any server with the Messages API."""

    provider = "anthropic"
    default_url = "https://api.anthropic.com"
    path = "/v1/messages"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    reply_field = "content"

    def make_sdk(self, **options: Any) -> Any:
        import anthropic

        # Jianmu's tracing has a span for each model call, which the SDK's own would double.
        return anthropic.AsyncAnthropic(**options, open_telemetry=False)

    def exchange(self, request: ModelRequest, stream: bool, refused: set[str]) -> MessagesExchange:
        extra_key = self.extra_key
        forgets = "old_thinking" in refused
        body = conversation_of(request.messages, extra_key, forgets)
        body["max_tokens"] = self.max_tokens or DEFAULT_MAX_TOKENS
        if request.tools:
            body["tools"] = tools_of(request.tools)
            body["tool_choice"] = tool_choice_of(request.tool_choice)
        if self.base_url == self.default_url:
            # Each step of an agent resends the last one's prompt, and Claude caches only if asked.
            body["cache_control"] = {"type": "ephemeral"}
        if stream:
            body["stream"] = True
        return MessagesExchange(body, extra_key, forgets)

    def refused_feature(self, error: AttemptError, body: Json) -> str | None:
        # A signature holds only while all before it is unchanged, so trimming the history, or a
        # new prompt, tool or model, can void it.
        is_void = re.search(r"signature.*thinking|thinking.*cannot be modified", error.text)
        return "old_thinking" if is_void else None

    def remembers(self, feature: str) -> bool:
        return feature != "old_thinking"

    def reasoning(self, response: ModelResponse) -> str:
        layout = response.extra.get(self.extra_key, {}).get("layout", ())
        return "".join(block.get("thinking", "") for block in layout)
