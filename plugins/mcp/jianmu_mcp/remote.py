"""One server as a source of tools, across however many connections it takes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
from pathlib import Path
from typing import Any, cast

import httpx2
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from jianmu_core import (
    SetupError,
    Tool,
    ToolArgumentError,
    ToolContext,
    describe_error,
    json_value,
    unknown_name,
)
from jianmu_mcp import results
from jianmu_mcp.errors import MCPConnectionError, MCPToolError
from jianmu_mcp.link import Link
from jianmu_mcp.names import IDEMPOTENCY_KEY, tool_name
from jianmu_mcp.redaction import Redactor
from jianmu_mcp.settings import ServerSettings, matches

_SETTLING_TIME = 2.0

logger = logging.getLogger("jianmu.mcp")


class RemoteServer:
    """A lost server keeps its tools, and the next call to one of them connects again."""

    def __init__(self, name: str, settings: ServerSettings, base: Path) -> None:
        self._name, self._settings, self._base = name, settings, base
        self._redacted = Redactor(settings)
        self._link: Link | None = None
        self._listed: dict[str, types.Tool] = {}
        self.tools: list[Tool] = []

    async def open(self) -> None:
        """Connect, and list the tools."""
        link = self._link = self._new_link()
        if await link.ready() is None:
            raise SetupError(f"MCP server {self._name!r} could not be opened: {link.explain()}")
        # A slip here would quietly leave a tool unguarded. It is no error, as tools may come later.
        for key in ("tools", "exclude", "needs_approval", "retry_safe"):
            for pattern in set(getattr(self._settings, key)) - {"*"}:
                if not any(matches(name, (pattern,)) for name in self._listed):
                    problem = unknown_name("tool", pattern, self._listed)
                    logger.warning("In the %s of MCP server %r: %s", key, self._name, problem)

    async def close(self) -> None:
        """Disconnect, and end the server if it was started here."""
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    def _new_link(self) -> Link:
        return Link(self._name, self._settings, self._base, self._set_tools)

    def _set_tools(self, listed: list[types.Tool]) -> None:
        by_name = {each.name: each for each in listed}
        if by_name != self._listed:
            self._listed = by_name
            self.tools = [
                self._tool(each) for name, each in by_name.items() if self._settings.offers(name)
            ]

    def _tool(self, listed: types.Tool) -> Tool:
        return Tool(
            tool_name(self._name, listed.name),
            listed.description or listed.title or "",
            # Some providers refuse an object's schema that has no `properties`.
            {"type": "object", "properties": {}, **listed.input_schema},
            functools.partial(self._call, listed.name),
            _sendable,
            retry_safe=matches(listed.name, self._settings.retry_safe),
            needs_approval=matches(listed.name, self._settings.needs_approval),
            timeout=self._settings.timeout,
            effect_tags=("mcp", f"mcp:{self._name}.{listed.name}"),
        )

    async def _call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> Any:
        meta = cast("types.RequestParamsMeta", {IDEMPOTENCY_KEY: context.idempotency_key})
        # A server that has forgotten our session refuses a call without running it. That is the
        # only case in which one is sent twice.
        for may_resend in (True, False):
            link, client = await self._connected()
            if name not in self._listed:
                raise MCPToolError(f"MCP server {self._name!r} no longer has the tool {name!r}.")
            link.calls_in_flight += 1
            try:
                result = await client.call_tool(name, arguments, meta=meta)
                break
            except asyncio.CancelledError:
                # After a time-out, find out whether the tool was slow or the server has hung.
                link.relist()
                raise
            except Exception as error:
                link.relist()
                if not (may_resend and isinstance(error, SessionNotFoundError)):
                    raise self._failure(name, link, error) from None
            finally:
                link.calls_in_flight -= 1
        # The call may have changed the list, and the model's next step should see that.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLING_TIME):
                await link.ready()
        if result.is_error:
            raise MCPToolError(self._redacted(results.error_text(result)))
        return results.from_result(result)

    async def _connected(self) -> tuple[Link, Client]:
        for may_connect in (True, False):
            if (link := self._link) is None:
                raise MCPConnectionError(f"MCP server {self._name!r} is closed.")
            if (client := await link.ready()) is not None:
                return link, client
            # Of the calls that waited together, the first makes the link that all will use.
            if may_connect and self._link is link:
                self._link = self._new_link()
        assert link is not None
        raise self._unreachable(link.explain())

    def _unreachable(self, reason: str) -> MCPConnectionError:
        return MCPConnectionError(
            f"MCP server {self._name!r} could not be reached, so the call was not sent: {reason}"
        )

    def _failure(self, name: str, link: Link, error: Exception) -> Exception:
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return self._unreachable(link.explain(error))
        if isinstance(error, ConnectionClosedError):
            return MCPConnectionError(
                f"MCP server {self._name!r} was lost during {name}. The call may have run, and "
                f"was not sent again. {link.explain(error)}"
            )
        reason = str(error) if isinstance(error, MCPError) else describe_error(error)
        if self._settings.url:
            reason = link.explain(error)
        return MCPToolError(self._redacted(f"{self._name}.{name} failed: {reason}"))


def _sendable(arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse what has no form on the wire, since writing it would break the shared connection."""
    try:
        encoded = json.dumps(json_value(arguments), ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ToolArgumentError("The arguments must be JSON with valid Unicode text.") from None
    return dict(json.loads(encoded))
