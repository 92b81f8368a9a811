import asyncio
import datetime
import http
import operator
from typing import Annotated
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel

from jianmu_core import (
    Action,
    AgentTeam,
    Message,
    RunFailedError,
    StateManager,
    ToolCall,
    UnstorableError,
    open_store,
    role,
)
from jianmu_testing import simulate
from tests.support import until
from tests.support.trees import DoAsync, TreeRole, sink, value

any_text = st.text(st.characters(codec=None), max_size=5) | st.sampled_from(
    ["$", "v", "\ud800", "a/b", "\0", "长" * 300]
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | any_text
    | st.binary(max_size=4)
    | st.dates()
    | st.times()
    | st.timedeltas()
    | st.uuids()
    | st.decimals(allow_nan=False)
    | st.datetimes(timezones=st.sampled_from([None, datetime.UTC]))
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.sets(scalars, max_size=3)
        | st.dictionaries(any_text | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)
operations = st.lists(
    st.tuples(st.sampled_from(["set", "append", "commit"]), any_text.map("~{}".format), values),
    max_size=12,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(operations)
def test_state_reads_the_same_after_a_restart(changes):
    async def check(store):
        expected = {}
        async with AgentTeam([sink], store=store) as team:
            state = team.runtime.get_host(team.spawn("sink", agent_id="a")).state
            for operation, key, item in changes:
                if operation == "commit":
                    await team.runtime.flush()
                elif operation == "append" and isinstance(expected.setdefault(key, []), list):
                    state.append(key, item)
                    expected[key] = [*expected[key], item]
                else:
                    state.update({key: item})
                    expected[key] = item
        async with AgentTeam([sink], store=store) as team:
            await team.restore_snapshot(await team.save_snapshot())
            state = team.runtime.get_host("a").state
            assert {key: state.get(key) for key in expected} == expected

    store = open_store("sqlite:///:memory:")
    asyncio.run(check(store))
    store.close()


async def test_kernel_types_and_marker_like_data_round_trip(open_team):
    kept = {
        "message": Message(
            "x", tool_calls=[ToolCall("1", "t", {"a": 1}, {"sig": "s"})], extra={"k": 1}
        ),
        "marker": {"$": "datetime", "v": "os.system"},
        "zoned": datetime.datetime(2027, 7, 1, tzinfo=ZoneInfo("Asia/Shanghai")),
    }
    team = await open_team(sink)
    team.spawn("sink", agent_id="a", state=kept)
    await team.close()
    team = await open_team(sink)
    assert {key: value(team, "a", key) for key in kept} == kept
    assert value(team, "a", "zoned").tzinfo.key == "Asia/Shanghai"


def test_an_unstorable_value_is_refused_by_key_and_nothing_is_written():
    state = StateManager()
    with pytest.raises(
        UnstorableError, match=r"'bad' cannot be stored at \['lock'\]: a value of type Lock"
    ):
        state.update({"good": 1, "bad": {"lock": asyncio.Lock()}})
    assert state.to_dict() == {}


async def test_an_in_place_edit_is_saved_or_else_refused_by_key(open_team):
    @role
    def editor(profile, state, ctx):
        state.get("box")["items"].append(object() if profile.task else 1)

    team = await open_team(editor, max_restarts=0)
    await team.run("editor", agent_id="a", state={"box": {"items": []}})
    with pytest.raises(RunFailedError, match="'box' cannot be stored"):
        await team.run("editor", "bad", state={"box": {"items": []}})
    await team.close()
    assert value(await open_team(editor), "a", "box") == {"items": [1]}


async def test_a_nodes_writes_are_private_until_it_returns(open_team):
    written, go = [], asyncio.Event()

    @role
    async def writer(profile, state, ctx):
        state.update({"draft": 1})
        written.append(state.get("draft"))
        await go.wait()

    team = await open_team(writer)
    host = team.runtime.get_host(team.spawn("writer"))
    await until(lambda: written)
    assert (written, host.state.get("draft")) == ([1], None)
    go.set()
    await host.task
    assert host.state.get("draft") == 1


class Point(pydantic.BaseModel):
    x: int


class Typed(pydantic.BaseModel):
    total: Annotated[int, operator.add] = 0
    age: int = pydantic.Field(0, ge=0)
    points: list[Point] = []


async def test_reducers_lose_no_update_between_parallel_branches(open_team):
    async def add(state, ctx):
        state.update({"total": 2})
        await asyncio.sleep(0.005)
        state.update({"total": 1})
        state.append("points", {"x": "1"})

    def build():
        return Parallel("p", ParallelPolicy.SuccessOnAll(), [DoAsync(add), DoAsync(add)])

    subject = TreeRole("r", build, state_schema=Typed)
    team = await open_team(subject)
    await team.run("r", agent_id="a")
    await team.close()
    team = await open_team(subject)
    assert (value(team, "a", "total"), value(team, "a", "points")) == (6, [Point(x=1)] * 2)


def test_typed_state_validates_and_converts():
    state = StateManager(Typed)
    state.update({"age": "7", "points": [{"x": 1}]})
    assert (state.get("age"), state.get("points")) == (7, [Point(x=1)])
    with pytest.raises(ValueError, match="'age' does not fit"):
        state.update({"age": -1})
    copy = StateManager(Typed)
    copy.restore(state.checkpoint())
    assert copy.to_dict() == state.to_dict()


def branches(*actions, **attributes):
    def build():
        children = [DoAsync(action, f"branch {number}") for number, action in enumerate(actions)]
        return Parallel("all", ParallelPolicy.SuccessOnAll(), children)

    return TreeRole("branches", build, trigger="once", **attributes)


async def count_after_a_wait(state, ctx):
    await asyncio.sleep(0)
    state.update({"n": state.get("n") + 1})
    state.get("seen").append(state.get("n"))


@pytest.mark.parametrize("auto_start", [True, False])
async def test_a_branch_sees_the_writes_of_one_that_has_just_returned(store, auto_start):
    roles = [branches(*[count_after_a_wait] * 3)]
    async with AgentTeam(roles=roles, store=store, auto_start=auto_start) as team:
        result = await team.run("branches", state={"n": 0, "seen": []})
    assert (result.state["n"], result.state["seen"]) == (3, [1, 2, 3])


async def test_a_branch_that_returned_between_ticks_does_not_write_again_after_a_restart(store):
    options = {"roles": [branches(*[count_after_a_wait] * 2)], "store": store, "auto_start": False}
    async with AgentTeam(**options) as team:
        await team.runtime.step_agent(
            team.spawn("branches", agent_id="b", state={"n": 0, "seen": []})
        )
        await until(lambda: value(team, "b", "n") == 2)
    async with AgentTeam(**options) as team:
        assert (await team.wait("b")).state["seen"] == [1, 2]


async def test_a_step_returns_the_action_of_a_branch():
    class Game(pydantic.BaseModel):
        move: Annotated[str | None, Action] = None

    async def move(state, ctx):
        state.update({"move": "left"})

    async with AgentTeam(roles=[branches(move, state_schema=Game)], auto_start=False) as team:
        agent = team.spawn("branches")
        await team.runtime.step_agent(agent)
        await until(lambda: value(team, agent, "move") == "left")
        assert (await team.runtime.step_agent_with_actions(agent))[1] == {"move": "left"}


async def test_an_edit_that_equality_cannot_see_is_saved():
    @role
    def editor(profile, state, ctx):
        order = state.get("order")
        order["a"] = order.pop("a")
        state.get("flags")[0] = True

    async with AgentTeam(roles=[editor]) as team:
        result = await team.run("editor", state={"order": {"a": 1, "b": 2}, "flags": [1]})
    assert list(result.state["order"]) == ["b", "a"]
    assert result.state["flags"][0] is True


class Price(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]


class Closed(pydantic.BaseModel, extra="forbid"):
    side: int

    @pydantic.computed_field
    def area(self) -> int:
        return self.side**2


class Strict(pydantic.BaseModel, strict=True):
    day: http.HTTPStatus


class Awkward(pydantic.BaseModel):
    price: Price | None = None
    prices: list[Price] = []
    closed: Closed | None = None
    strict: Strict | None = None
    pair: list[int] = pydantic.Field(default=[], max_length=2)


def test_a_typed_value_reads_back_as_written_or_is_refused():
    state = StateManager(Awkward)
    state.update({"strict": Strict(day=http.HTTPStatus.OK)})
    assert state.get("strict").day is http.HTTPStatus.OK
    with pytest.raises(UnstorableError, match="'price' would change each time"):
        state.update({"price": Price(cents=1)})
    with pytest.raises(UnstorableError, match="'prices' would change each time"):
        state.append("prices", Price(cents=1))
    with pytest.raises(UnstorableError, match="'closed' cannot be read"):
        state.update({"closed": Closed(side=2)})


def test_appending_obeys_a_rule_for_the_whole_list():
    state = StateManager(Awkward)
    state.append("pair", 1)
    state.append("pair", 2)
    with pytest.raises(UnstorableError, match="at most 2"):
        state.append("pair", 3)
    assert state.get("pair") == [1, 2]


async def test_an_agent_whose_state_no_longer_fits_its_schema_is_held_with_its_mail(store):
    def keeper(kind):
        schema = pydantic.create_model("Kept", kept=(kind | None, None))

        @role(name="keeper", trigger="message", state_schema=schema)
        def keep(profile, state, ctx):
            state.update({"kept": f"{state.get('kept')} {ctx.message.content}"})

        return keep

    async with AgentTeam(roles=[keeper(str)], store=store) as team:
        team.spawn("keeper", agent_id="k", state={"kept": "one"})
    async with AgentTeam(roles=[keeper(int)], store=store) as team:
        assert "'kept' cannot be read" in str(team.runtime.check_stored()[0])
        await team.send("two", to_agent_id="k")
    async with AgentTeam(roles=[keeper(str)], store=store) as team:
        await team.wait_idle()
        assert value(team, "k", "kept") == "one two"


def test_branches_that_return_together_write_once_each_through_every_crash():
    async def count(state, ctx):
        await ctx.sleep(1)
        state.update({"n": state.get("n") + 1})

    async def program(team):
        result = await team.run("branches", agent_id="b", state={"n": 0})
        assert result.state["n"] == 3

    assert simulate(program, [branches(count, count, count)], seeds=3).crashes > 0
