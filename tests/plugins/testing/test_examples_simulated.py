"""Every example gives the same result in any order of events, and through a crash at any commit."""

import contextlib
import functools
import importlib
import json

import pytest

from jianmu_core import AgentTeam
from jianmu_testing import ScriptedModel, call, simulate
from tests.support import ROOT

EXAMPLES = ROOT / "contrib/examples"
FUNCTION = """
def {name}(values, limit):
    total = 0
    for value in values:
        if value > limit and value % 2 == 0:
            total += value * 2
        elif value < 0:
            total -= abs(value) + len(values)
    return total / max(len(values), 1)
"""


def check_job(example, entry, task, expected, **options):
    async def program(team):
        result = await team.run(entry, task, agent_id="job")
        expected(result.output, team)
        assert await team.runtime.dead_letters() == []

    assert simulate(program, EXAMPLES / example, seeds=9, **options).crashes > 10


def roles_of(team):
    return sorted(profile.role for profile in team.runtime.list_agents())


class ModelOf:
    """A model whose answer depends only on the request, as it must in every trial."""

    def __init__(self, answer):
        self._answer = answer

    async def complete(self, request):
        return await ScriptedModel(self._answer).complete(request)


def results(request):
    return [each.content for each in request.messages if each.role == "tool"]


def mail(request):
    """The body of each message, without the lines that say who sent it."""
    texts = [each.content for each in request.messages if each.role == "user"]
    return [text.split("\n")[1] if "\n" in text else text for text in texts]


def as_data(result):
    return json.loads(result) if isinstance(result, str) else result


@pytest.fixture(autouse=True)
def model_name(monkeypatch):
    monkeypatch.setenv("MODEL", "openai:unused")


def test_no_example_is_left_out():
    examples = {each.name for each in EXAMPLES.iterdir() if any(each.glob("*.py"))}
    assert {f"test_{name}" for name in examples} <= set(globals())


def test_coordinator():
    def expected(output, team):
        assert (output, roles_of(team)) == ("Done: Please count", ["coordinator", "worker"])

    check_job("coordinator", "coordinator", "count", expected)


def test_clones(tmp_path):
    for name in ("mean", "average"):
        (tmp_path / f"{name}.py").write_text(FUNCTION.format(name=name))
    (tmp_path / "broken.py").write_text("def broken(:")

    def expected(output, team):
        (group,) = output["clones"]
        assert group["copies"] == ["average.py:2 average", "mean.py:2 mean"]
        assert list(output["unreadable"]) == ["broken.py"]

    check_job("clones", "boss", str(tmp_path), expected, crash_seeds=1)


def test_swarm():
    def answer(request):
        tools, seen = [tool.name for tool in request.tools], results(request)
        task, *reports = mail(request)
        if "trend" in tools:
            if not seen:
                return call("trend", values=json.loads(task))
            return f"It grows by {as_data(seen[0])['change_per_period']}."
        if reports:
            return reports[-1]
        if "find_sales" not in tools:
            return "" if seen else call("create_agent", role="scout", guidance="Rye?")
        if not seen:
            return call("find_sales", product="rye", shop="harbour")
        figures = json.dumps(list(as_data(seen[0]).values()))
        return "" if seen[1:] else call("create_agent", role="analyst", guidance=figures)

    def expected(output, team):
        assert (output, roles_of(team)) == ("It grows by 16.8.", ["analyst", "leader", "scout"])

    model = ModelOf(answer)
    check_job("swarm", "leader", "Rye?", expected, default_model_client=model, crash_seeds=1)


def test_mixed_team():
    def answer(request):
        seen, (_, *findings) = results(request), mail(request)
        if findings:
            return " ".join(rule["text"] for rule in json.loads(findings[-1]))
        if not seen:
            return [
                call("subscribe_topic", topic="findings"),
                call("create_agent", role="scout"),
                call("create_agent", role="validator"),
            ]
        scout = as_data(seen[1])["agent_id"]
        return "" if seen[3:] else call("send_direct_message", to_agent_id=scout, content="remote")

    def expected(output, team):
        assert output == "Remote work is allowed on 3 days a week."
        assert roles_of(team) == ["leader", "scout", "validator"]

    model = ModelOf(answer)
    check_job(
        "mixed_team", "leader", "Remote?", expected, default_model_client=model, crash_seeds=1
    )


def test_support_service(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "support_service")
    service = importlib.import_module("service")
    refund = call("refund", order_id="A1", cents=400)
    model = ScriptedModel(call("look_up_order", order_id="A1"), refund, "Refunded.", by_turn=True)

    @contextlib.asynccontextmanager
    async def open_service(store, deps, **options):
        monkeypatch.setattr(service, "AgentTeam", functools.partial(AgentTeam, **options))
        conversations = service.Conversations(store, model, deps)
        yield conversations
        await conversations.close()

    async def program(conversations, shops):
        message = service.CustomerMessage(id="m1", text="Refund the lid.")
        while True:
            async with conversations.open("teas", "c1") as team:
                *_, last = [event async for event in service.answer(team, message)]
            if last.event == "reply":
                break
            assert shops["teas"].refunds == {}
            async with conversations.open("teas", "c1") as team:
                await team.runtime.approve(last.data[0]["id"])
        assert last.data == "Refunded."
        assert list(shops["teas"].refunds.values()) == [{"order_id": "A1", "cents": 400}]

    assert simulate(program, open_service, world=service.sample_shops, seeds=9).crashes > 10
