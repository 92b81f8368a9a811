import asyncio
import datetime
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
    AgentTeam,
    Message,
    RunFailedError,
    StateManager,
    ToolCall,
    UnstorableError,
    open_store,
    role,
)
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
