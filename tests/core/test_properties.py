"""Whatever is done to a team, each delivery is handled once and in order, or is a dead letter."""

import asyncio
import itertools
from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, rule, run_state_machine_as_test
from py_trees.decorators import Repeat

from jianmu_core import AgentTeam, WaitMessage, role
from tests.support.trees import Do, DoAsync, TreeRole, steps

GROUPS = st.sampled_from(["g", "h"])
session_numbers = itertools.count()


class Team(RuleBasedStateMachine):
    agents = Bundle("agents")

    def __init__(self, store):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.numbers = itertools.count(1)
        self.attempts = Counter()
        self.expected = defaultdict(list)
        self.members = defaultdict(set)
        self.children = defaultdict(list)
        self.hosts_at_death = {}
        self.poisoned = set()
        self.options = {
            "store": store,
            "session_id": f"s{next(session_numbers)}",
            "restart_backoff": 0,
            "max_restarts": 100,
        }
        self.open()

    def roles(self):
        def handle(state, ctx):
            number, failures = ctx.message.content
            state.append("seen", number)
            self.attempts[ctx.agent_id, number] += 1
            if self.attempts[ctx.agent_id, number] <= failures:
                raise ValueError("planted")

        async def think(state, ctx):
            await asyncio.sleep(0)
            await ctx.effect(asyncio.sleep, 0, retry_safe=True)

        async def handle_async(profile, state, ctx):
            await think(state, ctx)
            handle(state, ctx)

        return [
            role("function", trigger="message")(lambda profile, state, ctx: handle(state, ctx)),
            role("async", trigger="message")(handle_async),
            TreeRole("tree", lambda: steps(WaitMessage(), DoAsync(think), Do(handle))),
            TreeRole(
                "loop", lambda: Repeat("r", steps(WaitMessage(), DoAsync(think), Do(handle)), -1)
            ),
        ]

    def open(self):
        self.team = self.wait(AgentTeam(self.roles(), **self.options).start())
        self.runtime = self.team.runtime

    def wait(self, work):
        return self.loop.run_until_complete(work)

    def alive(self, agent):
        return agent not in self.hosts_at_death

    @rule(
        target=agents,
        kind=st.sampled_from(["function", "async", "tree", "loop"]),
        groups=st.sets(GROUPS),
    )
    def spawn(self, kind, groups):
        agent = self.team.spawn(kind, agent_id=f"a{next(self.numbers)}", groups=sorted(groups))
        for group in groups:
            self.members[group].add(agent)
        return agent

    @rule(target=agents, parent=agents)
    def spawn_child(self, parent):
        if not self.alive(parent):
            return parent
        child = self.team.spawn("tree", None, parent, "attached", agent_id=f"a{next(self.numbers)}")
        self.children[parent].append(child)
        return child

    @rule(
        to=agents | GROUPS, failures=st.sampled_from([0, 0, 0, 1, 2, 99]), copies=st.integers(1, 3)
    )
    def send(self, to, failures, copies):
        is_group = to in ("g", "h")
        for number in itertools.islice(self.numbers, copies):
            self.wait(
                self.team.send(
                    [number, failures], **{"group_id" if is_group else "to_agent_id": to}
                )
            )
            if failures == 99:
                self.poisoned.add(number)
            for agent in self.members[to] if is_group else [to]:
                self.expected[agent].append(number)

    @rule(agent=agents, group=GROUPS, joins=st.booleans())
    def join_or_leave(self, agent, group, joins):
        if self.alive(agent):
            (self.runtime.join_group if joins else self.runtime.leave_group)(agent, group)
            (self.members[group].add if joins else self.members[group].discard)(agent)

    @rule(agent=agents, action=st.sampled_from(["pause", "resume", "wake", "preempt_agent"]))
    def disturb(self, agent, action):
        if self.alive(agent):
            getattr(self.runtime, action)(agent)

    @rule(agent=agents)
    def kill(self, agent):
        family = [agent] if self.alive(agent) else []
        for member in family:
            family += filter(self.alive, self.children[member])
            self.hosts_at_death[member] = self.runtime.get_host(member)
            for members in self.members.values():
                members.discard(member)
        self.runtime.kill(agent)

    @rule(trips=st.integers(1, 10))
    def let_it_run(self, trips):
        for _ in range(trips):
            self.wait(asyncio.sleep(0))

    @rule()
    def reopen(self):
        self.wait(self.team.close())
        self.open()

    def teardown(self):
        try:
            for profile in self.runtime.list_agents():
                self.runtime.resume(profile.id)
            self.wait(self.team.wait_idle(60))
            letters = self.wait(self.runtime.dead_letters())
            for agent, sent in self.expected.items():
                host = self.hosts_at_death.get(agent) or self.runtime.get_host(agent)
                seen = host.state.get("seen", [])
                buried = [letter.content[0] for letter in letters if letter.agent_id == agent]
                assert sorted(seen + buried) == sent
                assert seen == sorted(seen)
                if self.alive(agent):
                    assert set(buried) == self.poisoned.intersection(sent)
                    assert [message.content[0] for message in host.state.get("messages")] == sent
        finally:
            self.wait(self.team.close())
            self.loop.close()


def test_each_delivery_is_handled_once_in_order_or_is_a_dead_letter(store):
    chosen = settings(max_examples=40, stateful_step_count=30, derandomize=True, deadline=None)
    run_state_machine_as_test(lambda: Team(store), settings=chosen)
