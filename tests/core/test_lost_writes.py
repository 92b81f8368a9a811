"""A write to state counts, or is refused by name."""

import asyncio
import operator
import random
from typing import Annotated

import pydantic
import pytest
from py_trees.common import ParallelPolicy
from py_trees.composites import Parallel

from jianmu_core import ConfigError, RunFailedError, role
from tests.support.trees import DoAsync, TreeRole, echo


@pytest.mark.parametrize("seed", range(30))
async def test_every_addition_counts_however_a_node_mixes_its_ways_of_writing(open_team, seed):
    rng = random.Random(seed)
    moves = [rng.choice(["edit", "edit", "append", "update", "save", "get"]) for _ in range(12)]

    @role
    async def job(profile, state, ctx):
        first = items = state.get("items")
        for number, move in enumerate(moves):
            if move == "edit":
                (first if "update" not in moves else items).append(number)
            elif move == "append":
                state.append("items", number)
            elif move == "save":
                ctx.save_progress(number)
            else:
                items = state.get("items")
                if move == "update":
                    state.update({"items": items})

    result = await (await open_team(job)).run("job", state={"items": []})
    assert result.state["items"] == [
        n for n, move in enumerate(moves) if move in ("edit", "append")
    ]


async def test_an_edit_after_a_reducer_or_an_append_is_merged(open_team):
    class Book(pydantic.BaseModel):
        folded: Annotated[list[str], operator.add] = ["a"]
        rows: list[dict] = [{"done": False}]

    @role(state_schema=Book)
    def job(profile, state, ctx):
        folded, (row,) = state.get("folded"), state.get("rows")
        state.update({"folded": ["b"]})
        state.append("rows", {"done": False})
        folded.append("c")
        row["done"] = True

    state = (await (await open_team(job)).run("job")).state
    assert (state["folded"], state["rows"]) == (["a", "b", "c"], [{"done": True}, {"done": False}])


async def test_edits_that_cannot_both_count_are_refused_by_name(open_team):
    @role
    def job(profile, state, ctx):
        old = state.get("items")
        state.append("items", 3)
        state.get("items").reverse()
        old.pop()

    with pytest.raises(RunFailedError, match="'items' was changed by the node itself"):
        await (await open_team(job, max_restarts=0)).run("job", state={"items": [1, 2]})


async def add_to_a_number(state, ctx, wait):
    count = state.get("count")
    await wait()
    state.update({"count": count + 1})


async def add_inside_a_dict(state, ctx, wait):
    totals = state.get("totals")
    await wait()
    totals["count"] += 1


async def add_to_a_list(state, ctx, wait):
    items = state.get("items")
    await wait()
    items.append(1)


@pytest.mark.parametrize("add", [add_to_a_number, add_inside_a_dict, add_to_a_list])
async def test_branches_that_read_wait_and_write_all_count(open_team, add):
    effects = []

    async def slow():
        effects.append(1)
        await asyncio.sleep(0.01)

    def build():
        nodes = [DoAsync(lambda s, ctx: add(s, ctx, lambda: ctx.effect(slow))) for _ in range(10)]
        return Parallel("p", ParallelPolicy.SuccessOnAll(), nodes)

    team = await open_team(TreeRole("r", build), restart_policy="never")
    state = (await team.run("r", state={"count": 0, "totals": {"count": 0}, "items": []})).state
    assert (state["count"] + state["totals"]["count"] + sum(state["items"]), len(effects)) == (
        10,
        10,
    )


async def test_a_schema_with_an_excluded_field_is_refused(open_team):
    class Card(pydantic.BaseModel):
        number: str = pydantic.Field(exclude=True)

    class Wallet(pydantic.BaseModel):
        cards: list[Card] = []

    team = await open_team(role("job", state_schema=Wallet)(lambda profile, state, ctx: None))
    with pytest.raises(ConfigError, match=r"Card\.number is excluded"):
        team.spawn("job")


async def test_a_role_cannot_be_spawned_under_the_name_of_another(open_team):
    def named(name, greeting):
        return role(name)(lambda profile, state, ctx: {"output": greeting})

    team = await open_team(echo)
    assert [(await team.run(named("own", "hi"))).output for _ in range(2)] == ["hi", "hi"]
    for impostor in (named("echo", "hi"), named("own", "ho")):
        with pytest.raises(ConfigError, match="Another role is already named"):
            team.spawn(impostor)


@pytest.mark.parametrize("edited", [None, *range(6)])
async def test_an_edit_to_any_earlier_copy_is_saved_or_refused(open_team, edited):
    @role
    def job(profile, state, ctx):
        rows = []
        for number in range(6):
            state.append("rows", {"number": number})
            rows.append(state.get("rows")[-1])
        if edited is not None:
            rows[edited]["done"] = True

    team = await open_team(job, max_restarts=0)
    try:
        rows = (await team.run("job")).state["rows"]
    except RunFailedError as error:
        assert edited is not None and "state key 'rows'" in str(error)
    else:
        assert ["done" in row for row in rows] == [number == edited for number in range(6)]
