"""`ctx.call_tool`: an act that also passes middleware and the budget."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from jianmu_core.contracts.errors import ToolArgumentError
from jianmu_core.contracts.middleware import ToolInvocation
from jianmu_core.contracts.tools import Tool, ToolContext
from jianmu_core.contracts.values import MUTABLE_TYPES, copy_value, json_value
from jianmu_core.runtime.calls.access import TeamAccess
from jianmu_core.runtime.calls.acts import Acts
from jianmu_core.runtime.calls.approvals import Approvals
from jianmu_core.runtime.calls.budgets import Budgets
from jianmu_core.runtime.calls.external import origin_of, through
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.ids import Ids
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.scheduler import Scheduler
from jianmu_core.storage.journal import Journal
from jianmu_core.storage.lifetime import Lifetime
from jianmu_core.tree.protocols import Key, Pending
from jianmu_core.tree.replay.arguments import describe
from jianmu_core.tree.replay.call import NEW, Call
from jianmu_core.tree.task_frame import TaskFrame

ToolUse = tuple[Tool, dict[str, Any]]


class ToolCalls(Acts[ToolUse]):
    """Runs tools. *layers* are the `on_tool_call` methods of middleware."""

    def __init__(
        self,
        journal: Journal,
        lifetime: Lifetime,
        scheduler: Scheduler,
        approvals: Approvals,
        asks: Asks,
        ids: Ids,
        budgets: Budgets,
        team_for: Callable[[Agent], TeamAccess],
        layers: list[Callable[..., Any]],
    ) -> None:
        super().__init__(journal, lifetime, scheduler, approvals, asks, ids)
        self._budgets, self._team_for, self._layers = budgets, team_for, layers

    def call(
        self, frame: TaskFrame, key: Key, tool: Tool, arguments: dict[str, Any], call_id: str | None
    ) -> Pending[Any]:
        """Record a tool call, and give the coroutine of its result."""
        call = frame.begin("tool", tool.name, key or frame.sign(describe(arguments)))
        self._check_parameters(frame, call, tool.shape, call_id)
        return self._outcome(frame, call, (tool, arguments))

    def _result_of(self, call: Call, given: ToolUse) -> Any:
        return copy_value(call.value) if type(call.value) in MUTABLE_TYPES else call.value

    def _run(self, frame: TaskFrame, call: Call, given: ToolUse) -> Awaitable[Any]:
        tool, arguments = given
        if self._layers:
            return self._use_through_middleware(frame, call, tool, arguments)
        return self._use(frame, call, tool, arguments)

    async def _use_through_middleware(
        self, frame: TaskFrame, call: Call, tool: Tool, arguments: Any
    ) -> Any:
        chain = through(
            self._layers, lambda last: self._use(frame, call, last.tool, last.arguments)
        )
        origin = origin_of(frame.agent)
        result = await chain(ToolInvocation(origin, tool, copy_value(arguments), call.tool_call_id))
        return json_value(result, "The tool's result from middleware")

    async def _use(self, frame: TaskFrame, call: Call, tool: Tool, arguments: Any) -> Any:
        agent: Agent = frame.agent
        runner = agent.runner
        if not isinstance(arguments, dict):
            raise ToolArgumentError(f"The arguments of {tool.name} must be an object.")
        shown = json_value(arguments, "The tool's arguments")
        # The tool gets a copy, so that it cannot edit what the transcript and the record hold.
        parsed = copy_value(shown)
        if tool.parse is not None:
            parsed = tool.parse(parsed)
        # What a model wrote is in its transcript anyway, and a person has to be able to read it.
        if not (call.tool_call_id and frame.node.conversational):
            shown = runner.conceal(shown)
        asks = tool.needs_approval
        needs_approval = bool(asks and call.state == NEW and (not callable(asks) or asks(parsed)))
        defaults = runner.conceal(_defaults_of(tool)) if asks else None
        if not self._admit(frame, call, shown, needs_approval, defaults):
            await self._await_admission(frame, call)
            if call.settled:
                return call.value
        if call.token is None:
            self._budgets.spend_tool_call(agent)
            call.reserve(self._ids.unique())
        context = ToolContext(agent.id, call.token, runner.ctx.deps, runner.ctx.sandbox)
        if not tool.inline:
            begin = functools.partial(tool.run, parsed, context)
            result = await self._act(frame, call, begin, shown, tool.retry_safe, tool.timeout)
            return json_value(result, "The tool's result")
        if call.inline_result is None:
            context.team = self._team_for(agent)
            self._start(frame, call, True, shown)
            call.keep_inline_result(json_value(tool.run(parsed, context), "The tool's result"))
        return (call.inline_result or [None])[0]


def _defaults_of(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters.get("properties") or {}
    return {
        name: schema["default"]
        for name, schema in properties.items()
        if isinstance(schema, dict) and "default" in schema
    }
