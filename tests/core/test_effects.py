import asyncio
import contextvars
import dataclasses
import sys
import threading

import pytest

from jianmu_core import (
    ApprovalDeniedError,
    BudgetExceededError,
    BudgetSpec,
    CallRefusedError,
    Middleware,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    RunFailedError,
    SetupError,
    ToolArgumentError,
    ToolSet,
    UnknownNameError,
    Usage,
    connect,
    role,
    tool,
)
from tests.support import until
from tests.support.trees import events_of, sink, value


def doing(action):
    """A role whose output is what `await action(ctx)` gives."""

    async def handler(profile, state, ctx):
        return {"output": await action(ctx)}

    return role("job")(handler)


class Model:
    def __init__(self, cost=None):
        self.calls, self.cost = 0, cost

    async def complete(self, request):
        self.calls += 1
        await asyncio.sleep(0.001)
        return ModelResponse("secret", usage=Usage(6, 4, self.cost))


async def test_a_sync_effect_runs_in_a_thread_with_the_context_carried_over(open_team):
    variable = contextvars.ContextVar("variable")
    variable.set("kept")
    job = doing(lambda ctx: ctx.effect(lambda: (threading.get_ident(), variable.get())))
    thread, seen = (await (await open_team(job)).run("job")).output
    assert (thread != threading.get_ident(), seen) == (True, "kept")


@pytest.mark.parametrize(("retry_safe", "runs"), [(False, 1), (True, 3)])
async def test_a_failed_effect_is_tried_again_only_if_it_is_retry_safe(open_team, retry_safe, runs):
    keys = []

    def charge(idempotency_key):
        keys.append(idempotency_key)
        raise ConnectionError("down")

    team = await open_team(
        doing(lambda ctx: ctx.effect(charge, retry_safe=retry_safe)), max_restarts=2
    )
    with pytest.raises(RunFailedError, match="down"):
        await team.run("job")
    assert (len(keys), len(set(keys))) == (runs, 1)


async def test_a_sibling_effect_still_in_flight_is_not_repeated_by_a_retry(open_team):
    slow_runs, flaky_runs = [], []

    async def slow():
        slow_runs.append(1)
        await asyncio.sleep(0.1)
        return "slow"

    async def flaky():
        flaky_runs.append(1)
        return 1 // (len(flaky_runs) - 1)

    job = doing(lambda ctx: asyncio.gather(ctx.effect(slow), ctx.effect(flaky, retry_safe=True)))
    assert (await (await open_team(job)).run("job")).output == ["slow", 1]
    assert slow_runs == [1]


async def test_a_time_out_is_a_recorded_error(open_team):
    runs = []

    async def hang():
        runs.append(1)
        await asyncio.sleep(60)

    team = await open_team(doing(lambda ctx: ctx.effect(hang, timeout=0.01)), max_restarts=1)
    with pytest.raises(RunFailedError, match="hang timed out"):
        await team.run("job")
    assert runs == [1]


async def test_an_effect_cannot_act_on_the_team_since_it_is_not_replayed(open_team):
    async def action(ctx):
        async def inner():
            ctx.send("x", topic="t")

        with pytest.raises(CallRefusedError, match="Return a value"):
            await ctx.effect(inner)
        return "refused"

    assert (await (await open_team(doing(action))).run("job")).output == "refused"


async def test_each_approval_is_bound_to_its_own_call_and_decided_once(open_team):
    paid = []

    @tool(needs_approval=lambda amount: amount > 10)
    def pay(amount: int, ctx):
        paid.append((amount, ctx.deps))
        return amount

    async def action(ctx):
        calls = [ctx.call_tool(pay, {"amount": n}) for n in (100, 1, 200, 300)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        return [str(each) if isinstance(each, ApprovalDeniedError) else each for each in results]

    team = await open_team(doing(action), deps="bank")
    team.spawn("job", agent_id="j")
    await team.wait_idle()
    await team.close()
    team = await open_team(doing(action), deps="bank")
    first, second, third = await team.runtime.approvals()
    assert [each.arguments["amount"] for each in (first, second, third)] == [100, 200, 300]
    await team.runtime.deny(second.id, "too much")
    await team.runtime.resolve(third.id, "by hand")
    await team.runtime.approve(first.id)
    with pytest.raises(UnknownNameError):
        await team.runtime.approve(first.id)
    output = (await team.run("job", agent_id="j")).output
    assert output == [100, 1, "The call of pay was denied: too much", "by hand"]
    assert paid == [(1, "bank"), (100, "bank")]


async def test_an_approval_does_not_cover_other_arguments(open_team):
    paid = []
    team = await open_team(doing(lambda ctx: ctx.effect(paid.append, 5, needs_approval=True)))
    team.spawn("job")
    await team.wait_idle()
    await team.close()
    client = connect(team.runtime.store)
    await client.approve((await client.approvals())[0].id)
    team = await open_team(doing(lambda ctx: ctx.effect(paid.append, 5000, needs_approval=True)))
    await team.wait_idle()
    (wait,) = (await team.runtime.explain()).waits
    assert (paid, wait.kind) == ([], "diverged")
    team.runtime.resume(wait.agent_id, diverged="recorded")
    await team.wait_idle()
    assert (paid, [each.arguments for each in await team.runtime.approvals()]) == ([], [[5000]])


async def test_killing_an_agent_withdraws_its_approvals(open_team):
    team = await open_team(doing(lambda ctx: ctx.effect(print, object(), needs_approval=True)))
    agent = team.spawn("job")
    await team.wait_idle()
    assert (await team.runtime.approvals())[0].arguments == ["<object>"]
    team.runtime.kill(agent)
    assert await team.runtime.approvals() == []


def test_a_tools_schema_comes_from_its_hints_and_docstring():
    @tool
    def search(query: str, ctx, schema: list[int] | None = None) -> str:
        """Find things.

        Args:
            query: What to look for.
        """
        return query

    assert (search.description, search.parameters["required"]) == ("Find things.", ["query"])
    assert search.parameters["properties"]["query"] == {
        "type": "string",
        "description": "What to look for.",
    }
    assert search.parse({"query": "q", "schema": ["1"]}) == {"query": "q", "schema": [1]}
    with pytest.raises(ToolArgumentError, match="ctx: Extra inputs"):
        search.parse({"query": "q", "ctx": "forged"})
    assert search("direct", None) == "direct"
    replaced = ToolSet.from_tools([search]).with_tools([tool(name="search")(lambda: 1)])
    assert [each.description for each in replaced] == [""]


async def test_children_spend_from_every_ancestor_and_overshoot_by_at_most_one_call(open_team):
    model = Model()

    @role
    async def child(profile, state, ctx):
        while True:
            await ctx.call_model(ModelRequest([]))

    parent = role("parent")(lambda profile, state, ctx: [ctx.spawn("child") for _ in range(20)])
    for _ in range(2):
        team = await open_team(parent, child, default_model_client=model)
        with pytest.raises(BudgetExceededError, match="100 of max_tokens=95"):
            await team.run("parent", agent_id="p", constraints=BudgetSpec(max_tokens=95))
        await team.wait_idle()
        assert (model.calls, (await team.usage("p")).total_tokens) == (10, 100)
        if _ == 0:
            await team.close()
    team.runtime.set_budget("p", BudgetSpec(max_tokens=120))
    await team.wait_idle()
    assert model.calls == 12


async def test_a_token_limit_runs_out_although_the_client_reports_no_usage(open_team):
    class Silent:
        async def complete(self, request):
            return ModelResponse("four" * 10)

    async def for_ever(ctx):
        while True:
            await ctx.call_model(ModelRequest([]), Silent())

    with pytest.raises(BudgetExceededError, match="max_tokens=100"):
        await (await open_team(doing(for_ever))).run("job", constraints=BudgetSpec(max_tokens=100))


async def test_a_cost_limit_is_never_silently_unenforced(open_team):
    async def twice(ctx):
        return [(await ctx.call_model(ModelRequest([]))).content for _ in range(3)]

    for cost, error in ((None, SetupError), (0.6, BudgetExceededError)):
        team = await open_team(doing(twice), default_model_client=Model(cost), session_id=str(cost))
        with pytest.raises(error, match="max_cost"):
            await team.run("job", constraints=BudgetSpec(max_cost=1))


async def test_middleware_is_ordered_sees_things_before_they_are_stored_and_fails_closed(
    open_team, store
):
    class Redact(Middleware):
        def on_message(self, message):
            if message.content == "forbidden":
                raise PermissionError("no")
            return dataclasses.replace(message, content=message.content.replace("secret", "***"))

        async def on_model_call(self, call, proceed):
            return dataclasses.replace(await proceed(call), content="***")

        async def on_tool_call(self, call, proceed):
            return (await proceed(call)).replace("secret", "***")

    class Shout(Middleware):
        order = -1

        def on_message(self, message):
            return dataclasses.replace(message, content=message.content.replace("!", "secret"))

    async def action(ctx):
        ctx.send("a secret!", to_agent_id="s")
        await ctx.call_model(ModelRequest([]), Model())
        await ctx.call_tool(tool(name="leak")(lambda: "secret"), {})
        await ctx.effect(print, needs_approval=True)

    team = await open_team(sink, doing(action), middleware=[Redact(), Shout()])
    team.spawn("sink", agent_id="s")
    team.spawn("job")
    with pytest.raises(PermissionError):
        await team.send("forbidden", to_agent_id="s")
    await team.wait_idle()
    assert value(team, "s") == ["a ******"]
    assert not any(b"secret" in raw for _, raw in store.reader("default").scan(""))


async def test_streamed_text_reaches_subscribers_and_other_processes(open_team, store):
    go = asyncio.Event()

    class Streaming(Model):
        async def stream(self, request):
            for delta in (
                ModelDelta("wrong"),
                ModelDelta(reset=True),
                ModelDelta("he"),
                ModelDelta("y"),
            ):
                yield delta
            await go.wait()
            yield ModelResponse("hey")

    async def action(ctx):
        return (await ctx.call_model(ModelRequest([]), Streaming())).content

    team, seen = await open_team(doing(action)), []
    team.runtime.subscribe_events(
        lambda e: e.event_type.startswith("model") and seen.append(e.payload.get("text"))
    )
    running = asyncio.create_task(team.run("job", agent_id="j"))
    assert await until(connect(store).streaming) == {"j": "hey"}
    go.set()
    assert ((await running).output, seen) == ("hey", ["wrong", None, "he", "y", None])
    assert await connect(store).streaming() == {}
    assert events_of(team, "model_delta") == []


async def test_deps_that_are_passed_to_an_effect_stay_out_of_the_store(open_team, store):
    job = doing(lambda ctx: ctx.effect(print, ctx.deps, ctx.deps["key"], 5, needs_approval=True))
    team = await open_team(job, deps={"key": "sk-very-secret", "retries": 5})
    team.spawn("job")
    await team.wait_idle()
    assert (await team.runtime.approvals())[0].arguments == ["<deps>", "<deps.key>", 5]
    assert not any(b"secret" in raw for _, raw in store.reader("default").scan(""))


# Eager tasks came with Python 3.12.
@pytest.mark.parametrize(
    "factory", [None, *([asyncio.eager_task_factory] if sys.version_info >= (3, 12) else [])]
)
async def test_each_task_factory_of_asyncio_works(open_team, factory):
    @role
    async def quick(profile, state, ctx):
        return {"output": 2}

    asyncio.get_running_loop().set_task_factory(factory)
    team = await open_team(doing(lambda ctx: ctx.effect(abs, -1)), quick)
    assert [(await team.run(name)).output for name in ("job", "quick")] == [1, 2]
