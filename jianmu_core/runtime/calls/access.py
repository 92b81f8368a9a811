"""What a model may do to the team through tools. The rules live here, whatever a tool is named."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jianmu_core.contracts.errors import CapExceededError, NotAllowedError
from jianmu_core.contracts.profiles import AgentProfile, AgentStatus
from jianmu_core.contracts.values import json_value
from jianmu_core.extensions.options import RuntimeOptions
from jianmu_core.extensions.roles import Roles
from jianmu_core.runtime.engine.agent import Agent
from jianmu_core.runtime.engine.directory import Directory
from jianmu_core.runtime.engine.lifecycle import Lifecycle
from jianmu_core.runtime.engine.mail.asks import Asks
from jianmu_core.runtime.engine.mail.post import Post
from jianmu_core.runtime.engine.mail.router import Router
from jianmu_core.runtime.engine.spawning import Spawner
from jianmu_core.storage.tables import Table


class TeamAccess:
    """The `ctx.team` of an inline tool. It always acts as the agent that called the tool."""

    def __init__(
        self,
        agent: Agent,
        *,
        options: RuntimeOptions,
        roles: Roles,
        dedupe: Table[Any],
        directory: Directory,
        spawner: Spawner,
        lifecycle: Lifecycle,
        router: Router,
        post: Post,
        asks: Asks,
    ) -> None:
        self._agent, self._options, self._roles, self._dedupe = agent, options, roles, dedupe
        self._directory, self._spawner, self._lifecycle = directory, spawner, lifecycle
        self._router, self._post, self._asks = router, post, asks

    @property
    def profile(self) -> AgentProfile:
        """The calling agent's profile."""
        return self._agent.profile

    def creatable_roles(self) -> dict[str, Any]:
        """The roles that this agent may create, by name."""
        return self._roles.creatable_by(self._agent.role)

    def agents(self) -> list[tuple[AgentProfile, AgentStatus]]:
        """Every agent of the session, with its status."""
        return self._directory.statuses()

    def spawn(self, role: str, task: Any = None, *, reuse_key: str | None = None) -> str:
        """Create an attached child. A repeated *reuse_key* gives the same one while it lives."""
        agent = self._agent
        earlier = self._recall("create", reuse_key)
        if earlier is not None and (child := self._directory.find(earlier)) and child.takes_mail:
            return child.id
        allowed = self.creatable_roles()
        if role not in allowed:
            raise NotAllowedError(
                f"You may not create an agent of role {role!r}. "
                f"Roles that you may create: {', '.join(allowed) or 'none'}."
            )
        self._check_family()
        self._check_chain()
        agent_id = self._spawner.spawn(agent, role, task, agent.id, "attached")
        self._remember("create", reuse_key, agent_id)
        return agent_id

    def send(
        self,
        content: Any,
        *,
        to_agent_id: str | None = None,
        group_id: str | None = None,
        topic: str | None = None,
        dedupe_key: str | None = None,
    ) -> int:
        """Send a message. A repeated *dedupe_key* gives the first `seq`, and sends nothing."""
        if (earlier := self._recall("send", dedupe_key)) is not None:
            return int(earlier)
        # An answer ends a chain, so it is never capped.
        if not (to_agent_id == "user" or self._asks.owed_to(self._agent, to_agent_id or "")):
            self._check_chain()
        if not to_agent_id:
            self._check_audience(group_id, topic)
        seq = self._post.send(
            self._agent, json_value(content, "The message"), to_agent_id, group_id, topic
        )
        self._remember("send", dedupe_key, seq)
        return seq

    def pause(self, agent_id: str) -> None:
        """Pause this agent or a descendant."""
        self._control("pause", self._lifecycle.pause, agent_id)

    def resume(self, agent_id: str) -> None:
        """Resume a descendant."""
        self._control("resume", self._lifecycle.resume, agent_id)

    def kill(self, agent_id: str) -> None:
        """Kill this agent or a descendant, with its attached children."""
        self._control("kill", self._lifecycle.kill, agent_id)

    def set_group(self, group_id: str, member: bool) -> None:
        """Join or leave a group."""
        self._router.set_membership(self._agent, "group", group_id, member)

    def set_topic(self, topic: str, member: bool) -> None:
        """Subscribe to a topic, or unsubscribe."""
        self._router.set_membership(self._agent, "topic", topic, member)

    def _control(self, verb: str, action: Callable[[str], None], agent_id: str) -> None:
        if self._agent not in self._directory.lineage(self._directory.get(agent_id)):
            own = ", ".join(self._directory.family(self._agent.id, self._options.max_descendants))
            raise NotAllowedError(
                f"You may {verb} only yourself and your descendants ({own}), not {agent_id!r}."
            )
        action(agent_id)

    def _check_family(self) -> None:
        options = self._options
        lineage = list(self._directory.lineage(self._agent))
        if len(lineage) > options.max_spawn_depth:
            raise CapExceededError(
                f"The cap on spawn depth ({options.max_spawn_depth}) is reached. "
                "Do the work yourself."
            )
        # A detached agent in the lineage is not in the family of those above it.
        tops = [each for each in lineage if each.attached_to is None or each is lineage[-1]]
        living = sum(
            len(self._directory.family(top.id, options.max_descendants + 1)) for top in tops
        )
        if living - 1 >= options.max_descendants:
            raise CapExceededError(
                f"The cap on live descendants ({options.max_descendants}) is reached. "
                "Reuse or kill an agent, or do the work yourself."
            )

    def _check_audience(self, group_id: str | None, topic: str | None) -> None:
        members = self._router.members(group_id, topic)
        if (group_id or topic) and all(member == self._agent.id for member in members):
            place = f"is in the group {group_id!r}" if group_id else f"subscribes to {topic!r}"
            raise NotAllowedError(f"No other agent {place}, so nothing was sent.")

    def _check_chain(self) -> None:
        limit = self._options.max_chain
        if self._agent.hops >= limit:
            raise CapExceededError(
                f"The cap on a chain of messages ({limit} since the last one from outside) is "
                "reached, so nothing was sent or created. End your turn with your final answer."
            )

    def _recall(self, kind: str, key: str | None) -> Any:
        if not key:
            return None
        return self._dedupe.rows.get(f"agent {self._agent.number} {kind} {key}")

    def _remember(self, kind: str, key: str | None, value: Any) -> None:
        if key:
            self._dedupe.put(f"agent {self._agent.number} {kind} {key}", value)
