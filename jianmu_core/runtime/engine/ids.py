"""The ids that a session gives out."""

from __future__ import annotations

import contextvars
from collections.abc import Callable

from jianmu_core.contracts.requests import RequestId
from jianmu_core.tree.frame import CURRENT


class Ids:
    """Makes them. *screens* are the `on_request` methods of middleware."""

    def __init__(self, factory: Callable[[], str], screens: list[Callable[[str], str]]) -> None:
        self.random = factory
        """A new id from the runtime's `id_factory`."""
        self._screens = screens
        self._token = factory().replace("-", "")[-24:]
        self._count = 0

    def unique(self) -> str:
        """An id for a request or an effect, which no other session or restore will give."""
        self._count += 1
        return f"{self._token}-{self._count}"

    def short(self) -> str:
        """An id that is unique in this session, and short enough to type."""
        self._count += 1
        return f"{self._token[-6:]}-{self._count}"

    def for_request(self, unique: str | None = None) -> str:
        """The id of a request from outside, with its caller's context variables."""
        request_id = unique or self.unique()
        for screen in self._screens:
            request_id = screen(request_id)
        context = contextvars.copy_context()
        if len(context) > (CURRENT in context):
            return RequestId.of(request_id, context)
        return request_id
