"""`ctx.call_tool`: an effect that also passes middleware and the budget."""

from __future__ import annotations

import functools
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from jianmu_core.contracts.errors import ToolArgumentError
from jianmu_core.contracts.middleware import ToolInvocation
from jianmu_core.contracts.tools import Tool, ToolContext
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, json_value
from jianmu_core.runtime.access import TeamAccess
from jianmu_core.runtime.calls.effects import Act, origin_of, through
from jianmu_core.tree.replay.call import NEW, Call
from jianmu_core.tree.task_frame import TaskFrame

if TYPE_CHECKING:
    from jianmu_core.runtime.session import Session


class ToolUse(Act):
    """One `ctx.call_tool`."""

    __slots__ = ("_arguments", "_tool")

    def __init__(self, session: Session, tool: Tool, arguments: dict[str, Any]) -> None:
        self.session = session
        self._tool, self._arguments = tool, arguments

    def result_of(self, call: Call) -> Any:
        return copy_value(call.value) if type(call.value) in MUTABLE_TYPES else call.value

    def run(self, frame: TaskFrame, call: Call) -> Awaitable[Any]:
        if self.session.extensions.tool_layers:
            return self._use_through_middleware(frame, call)
        return self._use(frame, call, self._tool, self._arguments)

    async def _use_through_middleware(self, frame: TaskFrame, call: Call) -> Any:
        chain = through(
            self.session.extensions.tool_layers,
            lambda last: self._use(frame, call, last.tool, last.arguments),
        )
        arguments = copy_value(self._arguments)
        result = await chain(ToolInvocation(origin_of(frame), self._tool, arguments, call.detail))
        return json_value(result, "The tool's result from middleware")

    async def _use(self, frame: TaskFrame, call: Call, tool: Tool, arguments: Any) -> Any:
        session, ctx = self.session, frame.runner.ctx
        host: Any = frame.runner.agent
        if not isinstance(arguments, dict):
            raise ToolArgumentError(f"The arguments of {tool.name} must be an object.")
        shown = json_value(arguments, "The tool's arguments")
        # The tool gets a copy, so that it cannot edit what the transcript and the record hold.
        parsed = copy_value(shown)
        if tool.parse is not None:
            parsed = tool.parse(parsed)
        # What a model wrote is in its transcript anyway, and a person has to be able to read it.
        if not (call.detail and frame.node.conversational):
            shown = ctx.conceal(shown)
        asks = tool.needs_approval
        needs_approval = bool(asks and call.state == NEW and (not callable(asks) or asks(parsed)))
        defaults = ctx.conceal(_defaults_of(tool)) if asks else None
        if not self.admit(frame, call, shown, needs_approval, defaults):
            await self.await_admission(frame, call)
            if call.settled:
                return call.value
        if call.token is None:
            session.budgets.spend_tool_call(host)
            call.reserve(session.unique_id())
        context = ToolContext(host.id, call.token, ctx.deps, ctx.sandbox)
        if not tool.inline:
            begin = functools.partial(tool.run, parsed, context)
            result = await self.act(frame, call, begin, (tool.retry_safe, tool.timeout), shown)
            return json_value(result, "The tool's result")
        if call.inline_result is None:
            context.team = TeamAccess(session, host)
            self.start(frame, call, True, shown)
            call.keep_inline_result(json_value(tool.run(parsed, context), "The tool's result"))
        return (call.inline_result or [None])[0]


def _defaults_of(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters.get("properties") or {}
    return {
        name: schema["default"]
        for name, schema in properties.items()
        if isinstance(schema, dict) and "default" in schema
    }
