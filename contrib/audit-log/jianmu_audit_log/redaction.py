"""Middleware that removes chosen patterns before anything stores them."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from jianmu_core import (
    AgentProfile,
    EffectError,
    Message,
    Middleware,
    ModelInvocation,
    ModelResponse,
    ToolInvocation,
    is_parts,
    json_value,
)

MASK = "[redacted]"


class Redactor(Middleware):
    """Masks *patterns* in tasks, mail, models' answers, and tools' arguments and results."""

    # A secret can be split between two deltas, where no pattern would find it.
    allows_streaming = False

    def __init__(self, patterns: Iterable[str | re.Pattern[str]]) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def redact(self, value: Any) -> Any:
        """A copy of JSON data, with every match in its text and keys masked."""
        if isinstance(value, str):
            for pattern in self._patterns:
                value = pattern.sub(MASK, value)
            return value
        if is_parts(value):
            # An image's base64 can match a pattern by chance.
            return [part if part["type"] == "image" else self.redact(part) for part in value]
        if isinstance(value, list):
            return [self.redact(item) for item in value]
        if isinstance(value, dict):
            return self._redact_mapping(value)
        return value

    def _redact_mapping(self, mapping: dict[str, Any]) -> dict[str, Any]:
        redacted: dict[str, Any] = {}
        for position, (key, item) in enumerate(mapping.items(), 1):
            masked = self.redact(key)
            # Two secret keys must not become one.
            redacted[f"{masked} {position}" if masked in redacted else masked] = self.redact(item)
        return redacted

    def on_spawn(self, profile: AgentProfile) -> AgentProfile:
        task, metadata = self.redact(profile.task), self.redact(profile.metadata)
        if "constraints" in metadata:
            # A masked path or limit would change what the agent is allowed to do.
            metadata["constraints"] = profile.metadata["constraints"]
        return replace(profile, task=task, metadata=metadata)

    def on_message(self, message: Message) -> Message:
        content, metadata = self.redact(message.content), self.redact(message.metadata)
        return replace(message, content=content, metadata=metadata)

    async def on_model_call(
        self, call: ModelInvocation, proceed: Callable[[ModelInvocation], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        response = await proceed(call)
        calls = [
            replace(each, arguments=self.redact(each.arguments)) for each in response.tool_calls
        ]
        return replace(response, content=self.redact(response.content), tool_calls=calls)

    async def on_tool_call(
        self, call: ToolInvocation, proceed: Callable[[ToolInvocation], Awaitable[Any]]
    ) -> Any:
        try:
            result = await proceed(replace(call, arguments=self.redact(call.arguments)))
        except Exception as error:
            # An error's text is recorded too.
            if (text := self.redact(str(error))) != str(error):
                raise EffectError(f"{type(error).__name__}: {text}") from None
            raise
        return self.redact(json_value(result, f"The result of tool {call.tool.name!r}"))
