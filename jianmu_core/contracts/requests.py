"""The context variables of a request from outside, which travel with its id and are not stored."""

from __future__ import annotations

from contextvars import Context
from typing import Any


class RequestId(str):
    """The id of a request whose caller had context variables. Read back, it is plain text."""

    __slots__ = ("context",)

    context: Context

    @classmethod
    def of(cls, text: str, context: Context) -> RequestId:
        """*text*, carrying *context*."""
        request_id = cls(text)
        request_id.context = context
        return request_id

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
