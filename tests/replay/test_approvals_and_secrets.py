"""An approval shows a call whole and holds only for that, and `deps` stay out of what is kept."""

import dataclasses
import functools
import typing
from types import MappingProxyType
from urllib.parse import quote

import pydantic
import pytest

from jianmu.swarm import SwarmRole
from jianmu_core import ReplayError, connect, role, tool
from jianmu_testing import ScriptedModel, call
from tests.support import until

paid = []
KEY = "sk-live-SECRET-123456"


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


@dataclasses.dataclass
class Refund:
    euros: int

    def pay(self):
        paid.append(self.euros)


def refund(order=None, euros=None):
    paid.append(order or euros)


def captured_dict(euros):
    order = {"euros": euros}
    return lambda: refund(order)


def edited_dict(euros):
    order = {"euros": euros}

    def pay():
        order.setdefault("currency", "EUR")
        refund(order)

    return pay


@dataclasses.dataclass
class Once(Refund):
    def pay(self):
        refund(self.euros)
        self.euros = 0


def delete(object_key, page_token=""):
    paid.append(object_key)


FORMS = {
    "edited dict": (lambda n: (edited_dict(n),), [{"order": {"euros": 10}}]),
    "edited object": (lambda n: (Once(n).pay,), [{"self": {"euros": 10}}]),
    "name like a key's": (
        lambda n: (functools.partial(delete, object_key=str(n)),),
        [{"object_key": "10", "page_token": "<hidden>"}],
    ),
    "dataclass": (lambda n: (refund, Refund(n)), [{"euros": 10}, {"euros": None}]),
    "partial": (lambda n: (functools.partial(refund, euros=n),), [{"euros": 10, "order": None}]),
    "closure": (lambda n: (lambda: refund(n),), [{"n": 10}]),
    "captured dict": (lambda n: (captured_dict(n),), [{"order": {"euros": 10}}]),
    "bound": (lambda n: (Refund(n).pay,), [{"self": {"euros": 10}}]),
}


@pytest.mark.parametrize("call_key", [None, "the refund"])
@pytest.mark.parametrize("form", FORMS)
async def test_an_approval_shows_every_argument_and_holds_for_no_others(
    open_team, store, form, call_key
):
    make, shown = FORMS[form]

    @role
    async def clerk(profile, state, ctx):
        await ctx.effect(*make(state.get("euros")), needs_approval=True, call_key=call_key)

    team = await open_team(clerk)
    team.spawn("clerk", agent_id="c", state={"euros": 10})
    (approval,) = await until(team.runtime.approvals)
    assert approval.arguments == shown
    team.runtime.get_host("c").state.update({"euros": 9000})
    await team.close()
    await connect(store).approve(approval.id)
    team = await open_team(clerk)
    await team.wait_idle()
    assert paid == []
    assert "9000" in f"{await team.runtime.explain()} {await team.runtime.approvals()}"


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda deps: (refund, deps["order"]), [{"euros": 10}, {"euros": None}]),
        (
            lambda deps: (functools.partial(delete, "a", page_token=str(deps["order"])),),
            ["a", {"page_token": "<hidden>"}],
        ),
    ],
)
async def test_an_approval_holds_for_data_in_deps_and_for_what_it_hides(open_team, call, shown):
    @role
    async def clerk(profile, state, ctx):
        await ctx.effect(*call(ctx.deps), needs_approval=True, call_key="refund")

    team = await open_team(clerk, deps={"order": {"euros": 10}})
    team.spawn("clerk", agent_id="c")
    (approval,) = await until(team.runtime.approvals)
    assert approval.arguments == shown
    await team.close()
    team = await open_team(clerk, deps={"order": {"euros": 9000}})
    await team.wait_idle()
    assert [each.id == approval.id for each in await team.runtime.approvals()] == [False]


async def test_an_approval_outlasts_what_its_effect_changes_by_itself(open_team):
    tries = []

    def flaky():
        tries.append(1)
        return 1 / (len(tries) - 1)

    @role
    async def clerk(profile, state, ctx):
        await ctx.effect(flaky, needs_approval=True, retry_safe=True)

    team = await open_team(clerk, restart_backoff=0)
    team.spawn("clerk", agent_id="c")
    await team.runtime.approve((await until(team.runtime.approvals))[0].id)
    await team.wait_idle()
    assert len(tries) == 2


async def test_an_argument_that_is_edited_during_the_wait_is_asked_about_again(open_team):
    order = Refund(10)

    @role
    async def clerk(profile, state, ctx):
        await ctx.effect(refund, order, 0, needs_approval=True)

    team = await open_team(clerk)
    team.spawn("clerk")
    (approval,) = await until(team.runtime.approvals)
    order.euros = 9000
    await team.runtime.approve(approval.id)
    (again,) = await until(team.runtime.approvals)
    assert (again.arguments, paid) == ([{"euros": 9000}, 0], [])


def in_euros(amount: int, currency: str = "EUR"):
    """Pay."""
    paid.append(currency)


def reworded(amount: int, currency: str = "EUR"):
    """Pay back.

    Args:
        amount: How much.
    """
    paid.append(currency)


def in_dollars(amount: int, currency: str = "USD"):
    """Pay."""
    paid.append(currency)


@pytest.mark.parametrize(
    ("deployed", "is_held"), [(None, True), (in_dollars, True), (reworded, False)]
)
async def test_a_deploy_that_changes_an_approved_tool_is_reported_and_holds_the_agent(
    open_team, store, deployed, is_held
):
    def clerk(function):
        tools = [tool(function, name="pay", needs_approval=True)] if function else []
        model = ScriptedModel(call("pay", amount=5), "done", by_turn=True)
        return SwarmRole("clerk", model_client=model, tools=tools)

    team = await open_team(clerk(in_euros))
    team.spawn("clerk", "go", agent_id="c")
    (approval,) = await until(team.runtime.approvals)
    assert approval.arguments == {"amount": 5, "currency": "EUR"}
    await team.close()
    await connect(store).approve(approval.id)
    before = store.reader("default").scan("")
    waits = type(team)([clerk(deployed)], store=store).runtime.check_stored()
    assert [wait.kind for wait in waits] == ["diverged"] * is_held
    assert (paid, store.reader("default").scan("")) == ([], before)
    team = await open_team(clerk(deployed))
    if is_held:
        with pytest.raises(ReplayError, match="removed or given other parameters"):
            await team.wait("c")
    await team.wait_idle()
    assert paid == ([] if is_held else ["EUR"])


@dataclasses.dataclass(slots=True)
class Slots:
    key: str


class Named(typing.NamedTuple):
    key: str


class Settings(pydantic.BaseModel):
    token: pydantic.SecretStr
    database: pydantic.AnyUrl


class Client:
    def __init__(self, key):
        self._headers = {"Authorization": key}


def settings(key):
    return Settings(token=key, database=f"postgresql://app:{key[::-1]}@localhost/db")


DEPS = {
    "slots": (Slots, lambda deps: deps.key),
    "named tuple": (Named, lambda deps: {"x-api-key": deps.key}),
    "deep": (lambda key: {"a": {"b": Slots(key)}}, lambda deps: [f"Bearer {deps['a']['b'].key}!"]),
    "read-only": (lambda key: MappingProxyType({"key": key}), lambda deps: deps["key"]),
    "secret text": (settings, lambda deps: deps.token.get_secret_value()),
    "url": (settings, lambda deps: str(deps.database)),
    "client": (Client, lambda deps: deps._headers["Authorization"].encode()),
    "class attribute": (lambda key: type("Config", (), {"key": key})(), lambda deps: deps.key),
    "class": (lambda key: type("Config", (), {"KEY": key}), lambda deps: deps.KEY),
    "part of a url": (settings, lambda deps: deps.database.password),
    "part of a header": (lambda key: Slots(f"Bearer {key}"), lambda deps: deps.key.split()[1]),
    "escaped": (lambda key: Slots(f"a\\b'\n{key}"), lambda deps: deps.key),
    "quoted": (lambda key: Slots(f"a/+{key}"), lambda deps: quote(deps.key, safe="")),
    "whole": (Slots, lambda deps: deps),
    "among much else": (
        lambda key: {"rows": [f"row number {n}" for n in range(5000)], "z": {"z": {"z": key}}},
        lambda deps: deps["z"]["z"]["z"],
    ),
}


@pytest.mark.parametrize("form", DEPS)
async def test_no_secret_from_deps_is_kept_and_keys_can_rotate(open_team, store, form):
    make, pick = DEPS[form]

    def fail(credential):
        paid.append(1)
        raise PermissionError(f"{credential!r} was refused")

    @role
    async def caller(profile, state, ctx):
        secret = pick(ctx.deps)
        with pytest.raises(PermissionError):
            await ctx.effect(fail, secret)
        if type(secret) is str:
            await ctx.call_tool(tool(name="use")(lambda key: None), {"key": secret})
        await ctx.effect(lambda *, header: len([secret]), header=secret, needs_approval=True)

    kept = []
    for key in (KEY, KEY.replace("123", "987")):
        team = await open_team(caller, deps=make(key))
        team.spawn("caller", agent_id="c")
        await team.wait_idle()
        kept += [*store.reader("default").scan(""), *team.runtime.event_bus.get_all()]
        (approval,) = await team.runtime.approvals()
        await team.close()
    await connect(store).approve(approval.id)
    await (await open_team(caller, deps=make(key))).wait("c")
    assert paid == [1]
    assert "SECRET" not in repr(kept) and "TERCES" not in repr(kept)


async def test_an_error_that_ends_a_node_shows_no_secret(open_team, store, caplog):
    @role
    async def caller(profile, state, ctx):
        raise PermissionError("refused") from ValueError(f"{ctx.deps.key} is wrong")

    @role
    def blunt(profile, state, ctx):
        raise PermissionError(f"{ctx.deps.key} was refused")

    caplog.set_level("INFO")
    team = await open_team(caller, blunt, deps=Slots(KEY), max_restarts=1, restart_backoff=0)
    team.spawn("caller"), team.spawn("blunt")
    await team.wait_idle()
    kept = [*store.reader("default").scan(""), *team.runtime.event_bus.get_all(), caplog.text]
    assert "SECRET" not in repr(kept) and "<deps.key> is wrong" in caplog.text


async def test_a_reordered_list_in_deps_is_not_taken_for_a_rotated_key(across_a_restart):
    async def work(state, ctx):
        await ctx.effect(paid.append, ctx.deps[0])

    customers = ["ann@example.org", "bob@example.org"]
    with pytest.raises(ReplayError):
        await across_a_restart(work, before={"deps": customers}, after={"deps": customers[::-1]})
