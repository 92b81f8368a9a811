"""The nodes that spawn and send."""

from __future__ import annotations

import inspect
from typing import Any

from jianmu_core.contracts.errors import ConfigError
from jianmu_core.contracts.events import AgentEvent
from jianmu_core.contracts.messages import Message
from jianmu_core.contracts.values import json_value
from jianmu_core.tree.nodes import FAILURE, SUCCESS, AsyncNode, Status


class _RuntimeNode(AsyncNode):
    """Finishes inside the tick on its agent's own runtime, and uses a task on any other."""

    _overridden = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ != __name__ and "update_async" in vars(cls):
            cls._overridden = True

    def __init__(self, name: str | None, runtime: Any, **options: Any) -> None:
        super().__init__(name, **options)
        self.runtime = runtime

    def _resolve_runtime(self) -> Any:
        return self.runtime or self.state_manager.runtime or self.ctx.runtime

    def _acts_in_tick(self) -> bool:
        runner = self.tree_runner
        return (
            runner is not None
            and runner.hosted
            and not self._overridden
            and (self.runtime or self.state_manager.runtime) is self.ctx.runtime
        )

    def _setting(self, static: Any, port: str, key: str) -> Any:
        if static is not None:
            return static
        if self.namespace is None and not self.ports:
            return self.state_manager.view(key)
        return self.read_port(port, state_key=key)

    def _fail(self, reason: str) -> Status:
        self.feedback_message = reason
        return FAILURE


class SpawnAgent(_RuntimeNode):
    """Creates an agent, and writes its id to *output_key*.

    Each static value overrides the state look-up of its `*_key`. With *reuse_if_present*, a
    living agent whose id is already at *output_key* is kept.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        role: Any = None,
        role_key: str = "role",
        task: Any = None,
        task_key: str = "task",
        parent_id: str | None = None,
        parent_id_key: str = "agent_id",
        mode: str = "detached",
        constraints: Any = None,
        constraints_key: str = "constraints",
        output_key: str = "spawned_agent_id",
        reuse_if_present: bool = False,
        runtime: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(name, runtime, **options)
        self.role, self.role_key = role, role_key
        self.task, self.task_key = task, task_key
        self.parent_id, self.parent_id_key = parent_id, parent_id_key
        self.constraints, self.constraints_key = constraints, constraints_key
        self.mode = mode
        self.output_key = output_key
        self.reuse_if_present = reuse_if_present

    def update(self) -> Status:
        return self._spawn() if self._acts_in_tick() else super().update()

    async def update_async(self) -> Status:
        return self._spawn()

    def _spawn(self) -> Status:
        runtime = self._resolve_runtime()
        if not hasattr(runtime, "spawn"):
            return self._fail("no runtime that can spawn")
        if self.reuse_if_present:
            earlier = self.read_port("spawned_agent_id", state_key=self.output_key)
            is_alive = getattr(runtime, "is_alive", bool)
            if isinstance(earlier, str) and earlier and is_alive(earlier):
                return SUCCESS
        role = self._setting(self.role, "role", self.role_key)
        if not role:
            return self._fail(f"no role was given, and state has none at {self.role_key!r}")
        agent_id = runtime.spawn(
            role=role,
            task=self._setting(self.task, "task", self.task_key),
            parent_id=self._setting(self.parent_id, "parent_id", self.parent_id_key),
            mode=self.mode,
            constraints=self._setting(self.constraints, "constraints", self.constraints_key),
        )
        self.write_port("spawned_agent_id", agent_id, state_key=self.output_key)
        return SUCCESS


class SendMessage(_RuntimeNode):
    """Sends one message to exactly one agent, group or topic.

    Each static value overrides the state look-up of its `*_key`, and a static target suppresses
    the look-up of all three targets.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        to_agent_id: str | None = None,
        to_agent_key: str = "to_agent_id",
        group_id: str | None = None,
        group_key: str = "group_id",
        topic: str | None = None,
        topic_key: str = "topic",
        content: Any = None,
        content_key: str = "message",
        sender_id: str | None = None,
        sender_key: str = "agent_id",
        runtime: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(name, runtime, **options)
        if sum(map(bool, (to_agent_id, group_id, topic))) > 1:
            raise ConfigError("SendMessage takes at most one of to_agent_id, group_id and topic.")
        self.to_agent_id, self.to_agent_key = to_agent_id, to_agent_key
        self.group_id, self.group_key = group_id, group_key
        self.topic, self.topic_key = topic, topic_key
        self.content, self.content_key = content, content_key
        self.sender_id, self.sender_key = sender_id, sender_key

    def update(self) -> Status:
        if not self._acts_in_tick():
            return super().update()
        content = self.content
        if (
            content is None
            and (content := self._setting(None, "content", self.content_key)) is None
        ):
            return self._fail(f"no content was given, and state has none at {self.content_key!r}")
        to_agent_id, group_id, topic = (
            (self.to_agent_id, None, None) if self.to_agent_id else self._targets()
        )
        sender_id = self.sender_id
        if sender_id is None and (self.sender_key != "agent_id" or self.ports or self.namespace):
            sender_id = self._setting(None, "sender_id", self.sender_key)
        agent, content = self.ctx.runner.agent, json_value(content, "The message")
        # The send and this node's SUCCESS are one step, so there is nothing to replay.
        agent.surroundings.post.send(agent, content, to_agent_id, group_id, topic, None, sender_id)
        return SUCCESS

    async def update_async(self) -> Status:
        runtime = self._resolve_runtime()
        content = self._setting(self.content, "content", self.content_key)
        if content is None:
            return self._fail(f"no content was given, and state has none at {self.content_key!r}")
        sender_id = self._setting(self.sender_id, "sender_id", self.sender_key)
        route: dict[str, Any] = dict(
            zip(("to_agent_id", "group_id", "topic"), self._targets(), strict=True)
        )
        if hasattr(runtime, "send_message"):
            outcome = runtime.send_message(sender_id=sender_id, content=content, **route)
        elif hasattr(runtime, "emit"):
            payload = {"message": Message(content, sender_id, **route), "content": content, **route}
            outcome = runtime.emit(AgentEvent("message_sent", sender_id, payload))
        else:
            return self._fail("no runtime that can send")
        if inspect.isawaitable(outcome):
            await outcome
        return SUCCESS

    def _targets(self) -> tuple[str | None, str | None, str | None]:
        if self.to_agent_id or self.group_id or self.topic:
            return self.to_agent_id, self.group_id, self.topic
        return (
            self._setting(None, "to_agent_id", self.to_agent_key),
            self._setting(None, "group_id", self.group_key),
            self._setting(None, "topic", self.topic_key),
        )
