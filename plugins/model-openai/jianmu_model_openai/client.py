"""The client for Chat Completions."""

from __future__ import annotations

from typing import Any

from jianmu_core import ModelRequest, ModelResponse
from jianmu_core.providers import AttemptError, Json, ProviderClient, text_of
from jianmu_model_openai.replies import REASONING_FIELDS, ChatExchange
from jianmu_model_openai.requests import add_stand_ins, messages_of, tool_choice_of, tools_of


class OpenAIClient(ProviderClient):
    """A model at OpenAI, or at any server with the Chat Completions API."""

    provider = "openai"
    default_url = "https://api.openai.com/v1"
    path = "/chat/completions"
    url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    reply_field = "choices"

    def make_sdk(self, **options: Any) -> Any:
        import openai

        return openai.AsyncOpenAI(**options)

    def exchange(self, request: ModelRequest, stream: bool, refused: set[str]) -> ChatExchange:
        extra_key = self.extra_key
        body: Json = {"messages": messages_of(request.messages, extra_key)}
        add_stand_ins(body["messages"], refused)
        if request.tools:
            body["tools"] = tools_of(request.tools, simple="gemini" in self.model.lower())
            body["tool_choice"] = tool_choice_of(request.tool_choice)
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new.
        is_renamed = self.base_url == self.default_url or "max_tokens" in refused
        body["max_completion_tokens" if is_renamed else "max_tokens"] = self.max_tokens
        if stream:
            body["stream"] = True
            if "stream_options" not in refused:
                body["stream_options"] = {"include_usage": True}
        return ChatExchange(body, extra_key)

    def refused_feature(self, error: AttemptError, body: Json) -> str | None:
        if body.get("max_tokens") and "max_completion_tokens" in error.text:
            return "max_tokens"
        named = ("stream_options", "reasoning_content", "thought_signature")
        return next((name for name in named if name in error.text), None)

    def reasoning(self, response: ModelResponse) -> str:
        fields = response.extra.get(self.extra_key, {})
        return next((text_of(fields[name]) for name in REASONING_FIELDS if fields.get(name)), "")
