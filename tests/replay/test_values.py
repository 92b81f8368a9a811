"""A replay sees what the first attempt saw."""

import asyncio
import dataclasses
import datetime
import enum
import json
import subprocess
import typing
import uuid

import pydantic
import pytest

from jianmu_core import (
    AskError,
    Middleware,
    NoReplyError,
    ReplayError,
    UnknownNameError,
    role,
    tool,
)
from tests.support import until
from tests.support.trees import value


class Colour(enum.Enum):
    RED = "red"


class Line(pydantic.BaseModel):
    sku: str = pydantic.Field(alias="SKU")
    cents: typing.Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]
    note: str = pydantic.Field("", exclude=True)


class GiftLine(Line):
    wrapped: bool = True


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl


class Point(typing.NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Order:
    lines: list[Line]
    colour: Colour
    place: Point | None
    day: datetime.date


class Tags(pydantic.RootModel[list[Colour]]):
    pass


ORDER = Order(
    [Line(SKU="a", cents=1, note="fragile"), GiftLine(SKU="b", cents=2)],
    Colour.RED,
    Point(1, 2),
    datetime.date(2027, 1, 2),
)


@pytest.mark.parametrize(
    ("declared", "returned", "expected"),
    [
        (Order, ORDER, ORDER),
        ("Order | None", ORDER, ORDER),
        (Order | None, None, None),
        (dict[str, list[Order]], {"all": [ORDER]}, {"all": [ORDER]}),
        (list[Order], [], []),
        (Link, Link(url="https://example.org/a"), Link(url="https://example.org/a")),
        (Tags, Tags(["red"]), Tags(["red"])),
        (Point, [1, 2], Point(1, 2)),
        (dict, {"colour": Colour.RED}, {"colour": "red"}),
    ],
)
async def test_an_effect_gives_the_type_that_it_declares(
    across_a_restart, declared, returned, expected
):
    def fetch(*, limit) -> declared:
        return returned if limit == 3 else "the keyword was lost"

    results = await across_a_restart(lambda state, ctx: ctx.effect(fetch, limit=3))
    assert list(map(repr, results)) == [repr(expected)] * 2


@dataclasses.dataclass
class Basket:
    cents: int

    def __post_init__(self):
        self.euros, self.lock = self.cents / 100, asyncio.Lock()


class Page(pydantic.BaseModel):
    _cursor: str = ""


async def test_a_result_keeps_the_data_that_is_not_in_its_fields(across_a_restart):
    def fetch() -> tuple[Basket, Page]:
        page = Page()
        page._cursor = "next"
        return Basket(250), page

    async def work(state, ctx):
        basket, page = await ctx.effect(fetch)
        return basket.euros, page._cursor

    assert await across_a_restart(work) == [(2.5, "next")] * 2


@pytest.mark.parametrize(
    "define",
    [
        lambda fields: dataclasses.make_dataclass("Receipt", fields),
        lambda fields: typing.NamedTuple("Receipt", fields),
        lambda fields: pydantic.create_model("Receipt", **dict(fields)),
    ],
)
async def test_a_result_that_lacks_a_new_field_holds_the_agent(across_a_restart, define):
    versions = iter([[("cents", int)]])

    async def work(state, ctx):
        receipt = define(next(versions, [("cents", int), ("tax", int)]))

        def pay() -> receipt:
            return receipt(cents=1)

        await ctx.effect(pay)

    with pytest.raises(ReplayError, match=r"Receipt.*tax"):
        await across_a_restart(work)


async def by_assignment(state, ctx):
    total = 0

    def count():
        nonlocal total
        total = 3

    await ctx.effect(count)
    return total


async def by_a_captured_list(state, ctx):
    rows = []

    async def fetch(number):
        rows.append(number)

    await asyncio.gather(*(ctx.nested(fetch, number) for number in range(2)))
    return rows


async def by_an_argument(state, ctx):
    await ctx.effect(lambda into: into.append(1), rows := [])
    return rows


@pytest.mark.parametrize("work", [by_assignment, by_a_captured_list, by_an_argument])
async def test_a_node_is_held_rather_than_miss_what_a_call_wrote_to_it(across_a_restart, work):
    with pytest.raises(ReplayError, match="Have it return that value"):
        await across_a_restart(work)


async def test_an_object_that_is_called_declares_its_result_too(across_a_restart):
    class Locator:
        def __call__(self) -> Point:
            return Point(1, 2)

    results = await across_a_restart(lambda state, ctx: ctx.effect(Locator()))
    assert [point.y for point in results] == [2, 2]


async def test_a_set_in_typed_state_has_a_fixed_order(open_team):
    class Shelf(pydantic.BaseModel):
        tags: dict[str, set[int]] = {"all": {8, 1}}

    @role(state_schema=Shelf)
    def job(profile, state, ctx):
        return {"output": list(state.get("tags")["all"])}

    assert (await (await open_team(job)).run("job")).output == [1, 8]


async def test_a_result_that_a_person_gives_has_the_declared_type_too(open_team):
    def locate() -> Point: ...

    @role
    async def job(profile, state, ctx):
        return {"output": (await ctx.effect(locate, needs_approval=True)).y}

    team = await open_team(job)
    running = asyncio.create_task(team.run("job"))
    await team.runtime.resolve((await until(team.runtime.approvals))[0].id, {"x": 1, "y": 2})
    assert (await running).output == 2


async def test_a_set_iterates_in_one_order_whatever_its_hashes(across_a_restart):
    async def work(state, ctx):
        names = await ctx.effect(lambda: {"fay", "ann", "eve", "bob", "cat"})
        others = names - {"bob"} | {"dan", "abe"}
        names.add("zed")
        return list(names), list(others), list(state.get("tags")["all"]), isinstance(names, set)

    first, again = await across_a_restart(work, state={"tags": {"all": {"y", "x", "z"}}})
    assert first == again
    assert first == (
        ["ann", "bob", "cat", "eve", "fay", "zed"],
        ["ann", "cat", "eve", "fay", "abe", "dan"],
        ["x", "y", "z"],
        True,
    )


class DeclinedError(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code, self.response = code, subprocess.CompletedProcess("pay", code)


def with_a_cause():
    error = RuntimeError("wrapped")
    error.__cause__ = KeyError("inner")
    return error


def invalid_line():
    try:
        Line(SKU=1)
    except pydantic.ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (
            lambda: DeclinedError("visa", code=402),
            lambda e: (e.code, e.response.returncode, str(e)),
        ),
        (lambda: FileNotFoundError(2, "gone", "a.txt"), lambda e: (e.errno, e.filename, str(e))),
        (lambda: DeclinedError("visa", code=ORDER), lambda e: e.code),
        (lambda: KeyError(Colour.RED), lambda e: e.args),
        (with_a_cause, lambda e: repr(e.__cause__)),
        (lambda: KeyError("name"), lambda e: (e.args, str(e))),
        (lambda: json.JSONDecodeError("bad", "{", 1), lambda e: (e.pos, str(e))),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), lambda e: (e.start, str(e))),
        (lambda: subprocess.CalledProcessError(3, ["ls"]), lambda e: (e.returncode, e.cmd)),
        (invalid_line, lambda e: [(each["loc"], each["type"]) for each in e.errors()]),
        (lambda: ExceptionGroup("all", [KeyError(1)]), lambda e: repr(e.exceptions)),
    ],
)
async def test_a_recorded_error_has_its_own_class_and_fields(across_a_restart, make, fields):
    def fail():
        raise make()

    async def work(state, ctx):
        try:
            await ctx.effect(fail)
        except Exception as error:
            return type(error), fields(error)

    assert await across_a_restart(work) == [(type(make()), fields(make()))] * 2


async def test_an_error_class_that_the_node_defines_is_caught_again(across_a_restart):
    async def work(state, ctx):
        class LocalError(Exception):
            pass

        def fail():
            raise LocalError

        try:
            await ctx.effect(fail)
        except LocalError:
            return "caught"

    assert await across_a_restart(work) == ["caught", "caught"]


async def test_refusals_are_recorded_like_any_outcome(across_a_restart):
    wired = []

    class Closed(Middleware):
        async def on_tool_call(self, call, proceed):
            raise PermissionError("not now")

    async def work(state, ctx):
        with pytest.raises(PermissionError, match="not now"):
            await ctx.call_tool(tool(name="wire")(lambda: wired.append(1)), {})
        with pytest.raises(UnknownNameError):
            ctx.send("hello", to_agent_id="later")
        ctx.spawn("idle", agent_id="later")

    idle = role("idle", trigger="message")(lambda profile, state, ctx: wired.append("mail"))
    await across_a_restart(work, idle, before={"middleware": [Closed()]}, after={})
    assert wired == []


async def test_the_time_chance_and_ids_are_the_same_again(across_a_restart):
    async def work(state, ctx):
        return ctx.now(), ctx.random(), ctx.uuid(), ctx.uuid()

    first, again = await across_a_restart(work)
    moment, number, one, other = first
    assert first == again
    assert abs(datetime.datetime.now(datetime.UTC) - moment) < datetime.timedelta(minutes=2)
    assert (0 <= number < 1, type(one), one.version, one != other) == (True, uuid.UUID, 4, True)


async def test_mail_that_a_node_takes_later_is_not_in_its_hand_or_history_sooner(open_team):
    seen = []

    @role(trigger="message")
    async def desk(profile, state, ctx):
        def look():
            seen.append((ctx.message.content, [each.content for each in state.get("messages")]))

        look()
        ctx.take_messages()
        look()
        await ctx.effect(abs, 0, needs_approval=True)

    for _ in range(2):
        team = await open_team(desk)
        if not seen:
            for content in "AB":
                team.runtime.enqueue_internal_message(team.spawn("desk", agent_id="d"), content)
        await team.wait_idle()
        await team.close()
    assert seen == [("A", ["A"]), ("B", ["A", "B"])] * 2


async def test_the_errors_of_a_map_can_be_its_output_or_be_sent(open_team):
    @role
    async def boss(profile, state, ctx):
        results = await ctx.map("mute", [1])
        ctx.send(results, to_agent_id="user")
        return {"output": results}

    roles = (boss, role("mute", trigger="message")(lambda profile, state, ctx: None))
    team = await open_team(*roles)
    (error,) = (await team.run("boss", agent_id="b")).output
    assert type(error) is NoReplyError
    assert (await team.receive()).content == [{"error": "NoReplyError", "message": str(error)}]
    await team.close()
    (stored,) = value(await open_team(*roles), "b", "output")
    assert isinstance(stored, AskError) and str(stored) == str(error)


async def test_a_recipient_cannot_change_a_message_for_the_others(open_team):
    @role(trigger="message")
    def vandal(profile, state, ctx):
        state.append("seen", ctx.message.content)
        ctx.message.content = "defaced"
        state.get("messages")[-1].sender_id = "forged"
        state.append("seen", ctx.message.content)

    team = await open_team(vandal)
    agents = [team.spawn("vandal", topics=["t"]) for _ in range(3)]
    await team.send("as sent", topic="t")
    await team.wait_idle()
    assert [value(team, agent) for agent in agents] == [["as sent", "defaced"]] * 3
