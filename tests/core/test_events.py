import asyncio
import re
import threading
import uuid

import pytest

from jianmu_core import (
    EVENT_TYPES,
    AgentEvent,
    InMemoryEventBus,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    RuntimeEventBus,
    TelemetryHub,
    UnknownNameError,
    WaitMessage,
    connect,
    role,
)
from tests.support import ROOT
from tests.support.trees import TreeRole, sink


async def test_every_event_is_emitted_and_documented(open_team):
    class Model:
        async def stream(self, request):
            for item in (ModelDelta("x"), ModelDelta(reset=True), ModelResponse("y")):
                yield item

    @role
    async def busy(profile, state, ctx):
        await ctx.call_model(ModelRequest([]), Model())
        await ctx.effect(abs, 1)
        await ctx.effect(abs, 1, needs_approval=True)

    broken = role("broken")(lambda profile, state, ctx: 1 / 0)
    picky = TreeRole("picky", lambda: WaitMessage(match=lambda message: 1 / 0))
    options = {
        "mailbox_drain_max_iterations": 1,
        "message_store_gc_min_advance": 2,
        "same_run_no_send_retries": 1,
    }
    team = await open_team(sink, busy, broken, picky, max_restarts=1, **options)
    runtime, events = team.runtime, []
    runtime.subscribe_events(events.append)
    agent = team.spawn("sink", groups=["g"], topics=["t"])
    waiting = team.spawn("busy")
    team.spawn("broken")
    for target in (agent, agent, team.spawn("picky")):
        runtime.enqueue_internal_message(target, "x")
    await team.wait_idle()
    runtime.kill(waiting)
    runtime.leave_group(agent, "g")
    runtime.unsubscribe_topic(agent, "t")
    for action in (runtime.pause, runtime.resume, runtime.preempt_agent, runtime.kill):
        action(agent)
    with pytest.raises(UnknownNameError):
        await connect(runtime.store, team.session_id).start("missing")
    await team.restore_snapshot(await team.save_snapshot())
    assert {event.event_type for event in events} == set(EVENT_TYPES)
    for event in events:
        assert (event.payload["session_id"], event.payload["agent_id"]) == (
            "default",
            event.agent_id,
        )
        assert uuid.UUID(event.event_id).version == 4
    reference = (ROOT / "docs/reference/events.md").read_text(encoding="utf-8")
    assert set(EVENT_TYPES) <= set(re.findall(r"`(\w+)`", reference))


def test_the_bus_is_bounded_thread_safe_and_survives_a_broken_subscriber():
    bus, seen = InMemoryEventBus(max_buffer=10), []
    bus.subscribe(lambda event: 1 / (event.event_type != "break"))
    unsubscribe = bus.subscribe(seen.append)
    threads = [
        threading.Thread(target=lambda: [bus.emit(AgentEvent("x")) for _ in range(100)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    bus.emit(AgentEvent("break", created_at=4e9))
    unsubscribe()
    bus.emit(AgentEvent("unseen"))
    assert (len(seen), len(bus.get_all())) == (401, 10)
    assert [event.event_type for event in bus.get_since(3e9)] == ["break"]


async def test_buffered_events_keep_their_ids(open_team):
    team = await open_team(sink)
    await team.send("x", to_agent_id=team.spawn("sink"))
    first = team.runtime.event_bus.get_all()
    assert team.runtime.event_bus.get_all()[: len(first)] == first != []


async def test_lifecycle_events_are_bridged_under_dotted_names(open_team):
    bus, names = RuntimeEventBus(), []
    bus.subscribe(lambda event: names.append(event.event_type))
    team = await open_team(
        role("r")(lambda p, s, ctx: ctx.runtime_event_bus is bus), runtime_event_bus=bus
    )
    await team.run("r")
    assert names == ["agent.created", "agent.started"]


async def test_observability_follows_a_replaced_telemetry_hub(open_team):
    @role
    async def traced(profile, state, ctx):
        ctx.runtime.emit(AgentEvent("custom", profile.id))
        with TelemetryHub.default().span("lookup", table="users"):
            await asyncio.sleep(0)

    team, seen = await open_team(traced), []
    unsubscribe = team.runtime.subscribe_observability(seen.append, trace_events=True)
    old = TelemetryHub.set_default(TelemetryHub())
    try:
        await team.run("traced", agent_id="a")
        old.emit("from the old hub")
        unsubscribe()
        TelemetryHub.default().emit("too late")
    finally:
        TelemetryHub.set_default(old)
    assert [
        (e.event_type, e.agent_id, e.payload["table"]) for e in seen if e.source == "trace"
    ] == [("lookup", "a", "users")]
    assert "custom" in [event.event_type for event in seen]
