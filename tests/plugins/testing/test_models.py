"""Scripted and recorded models, and the fixtures that check them."""

import json
import subprocess
import sys

import pytest

from jianmu.swarm import SwarmRole
from jianmu_core import (
    AgentRuntime,
    AgentTeam,
    FormatError,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    SetupError,
    Usage,
    role,
)
from jianmu_testing import RecordedModel, ScriptedModel, ScriptError, call
from tests.support import model_server

pytest_plugins = ["pytester"]


def asking(text="Hello"):
    return ModelRequest([Message(text)])


async def test_each_kind_of_step_is_given_in_order():
    async def shout(request):
        return request.messages[-1].content.upper()

    priced = ModelResponse("dear", usage=Usage(5, 6))
    steps = ["text", call("a", name=1), [call("b"), call("b")], priced, shout, ModelError("busy")]
    with ScriptedModel(*steps) as model:
        text, one, two, dear, loud = [await model.complete(asking()) for _ in range(5)]
        with pytest.raises(ModelError, match="busy"):
            await model.complete(asking())
    assert (text.content, dear, loud.content) == ("text", priced, "HELLO")
    assert one.tool_calls[0].arguments == {"name": 1}
    assert len({each.id for each in one.tool_calls + two.tool_calls}) == 3


async def test_requests_are_kept_as_they_were_when_made():
    model, messages = ScriptedModel("a"), [Message("first")]
    await model.complete(ModelRequest(messages))
    messages.append(Message("later"))
    assert [each.content for each in model.requests[0].messages] == ["first"]


async def test_an_unused_step_fails():
    with (
        pytest.raises(ScriptError, match=r"never used:\n  2\. 'spare'"),
        ScriptedModel("used", "spare") as model,
    ):
        await model.complete(asking())


async def test_a_request_too_many_holds_the_agent_instead_of_being_retried():
    @role
    async def talker(profile, state, ctx):
        await ctx.call_model(asking("One more?"))

    model = ScriptedModel()
    async with AgentTeam([talker], default_model_client=model) as team:
        with pytest.raises(SetupError, match=r"asked for step 1.*One more\?"):
            await team.run("talker")
    assert len(model.requests) == 1
    with pytest.raises(ScriptError, match="asked for step 1"):
        model.verify()


async def test_a_step_of_no_known_kind_is_named():
    with pytest.raises(ScriptError, match="Step 1 of the script is 42"):
        await ScriptedModel(42).complete(asking())


@role(trigger="message")
def scout(profile, state, ctx):
    state.update({"orders": ctx.message.content})


async def lead_a_scout(model):
    """The model must address an agent whose id is new in every run."""
    async with AgentTeam([SwarmRole("lead"), scout], default_model_client=model) as team:
        scout_id = team.spawn("scout")
        result = await team.run("lead", f"Send {scout_id} north.")
        assert team.runtime.get_host(scout_id).state.get("orders") == "往北"
        return result.output, result.usage.total_tokens


async def test_a_recording_replays_with_no_server_and_new_agent_ids(tmp_path):
    def send(request):
        scout_id = request.last.split("Send ")[1].split()[0]
        return model_server.call("send_direct_message", to_agent_id=scout_id, content="往北")

    path = tmp_path / "recordings" / "lead.json"
    with model_server.ModelServer([send, "Sent."]) as server:
        client = AgentRuntime().resolve_model(server.model())
        with RecordedModel(path, lambda: client, record=True) as model:
            recorded = await lead_a_scout(model)
        await client.close()
    assert model_server.KEY not in path.read_text(encoding="utf-8")
    with RecordedModel(path) as model:
        assert await lead_a_scout(model) == recorded == ("Sent.", 30)


@pytest.fixture
async def recording(tmp_path):
    path = tmp_path / "talk.json"
    with RecordedModel(path, lambda: ScriptedModel("1", "2", "other"), record=True) as model:
        for text in ("Again", "Again", "Other"):
            await model.complete(asking(text))
    return path


async def test_answers_are_found_by_request_and_the_last_can_be_asked_for_again(recording):
    model = RecordedModel(recording)
    texts = ("Other", "Again", "Again", "Again")
    answers = [(await model.complete(asking(text))).content for text in texts]
    assert answers == ["other", "1", "2", "2"]


async def test_a_changed_request_fails_and_shows_the_difference(recording):
    model = RecordedModel(recording)
    with pytest.raises(ScriptError, match=r'(?s)JIANMU_RECORD=1.*\n\+ +"content": "Changed"'):
        await model.complete(asking("Changed"))
    with pytest.raises(ScriptError):
        model.finish()


async def test_a_recording_that_an_editor_saved_again_still_replays(recording):
    text = json.dumps(json.loads(recording.read_text()), indent=4, sort_keys=True)
    recording.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert (await RecordedModel(recording).complete(asking("Other"))).content == "other"


async def test_a_failed_recording_keeps_the_old_file(recording):
    before = recording.read_bytes()
    with pytest.raises(KeyError), RecordedModel(recording, ScriptedModel, record=True):
        raise KeyError
    assert recording.read_bytes() == before


def test_a_missing_or_damaged_recording_is_named(tmp_path):
    path = tmp_path / "talk.json"
    with pytest.raises(ScriptError, match=r"no recording .*talk\.json"):
        RecordedModel(path)
    path.write_text('{"format": 1, "exch')
    with pytest.raises(FormatError, match=r"talk\.json is not a usable recording"):
        RecordedModel(path)


def test_the_fixtures_check_their_models(pytester, monkeypatch):
    pytester.makepyfile(
        """
        import asyncio
        from jianmu_core import Message, ModelRequest
        from jianmu_testing import ScriptedModel

        def ask(model):
            return asyncio.run(model.complete(ModelRequest([Message("Hello")]))).content

        def test_unused(scripted_model):
            assert ask(scripted_model("used", "spare")) == "used"

        def test_recorded(recorded_model):
            assert ask(recorded_model("hello", lambda: ScriptedModel("Hi"))) == "Hi"
        """
    )
    monkeypatch.setenv("JIANMU_RECORD", "1")
    result = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*never used*"])
    assert '"Hi"' in (pytester.path / "recordings" / "hello.json").read_text()


def test_loading_the_pytest_plugin_imports_no_part_of_jianmu():
    script = "import sys, jianmu_testing.pytest_plugin; print('jianmu_core' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
