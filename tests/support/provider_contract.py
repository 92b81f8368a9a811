"""What both model clients must do, through their real SDKs against the scripted server."""

import asyncio
import subprocess
import sys
import uuid
from typing import Literal

import pydantic
import pytest

from jianmu.swarm import SwarmRole
from jianmu_core import (
    AgentTeam,
    ConfigError,
    Message,
    ModelRequest,
    SetupError,
    Tool,
    ToolCall,
    image_part,
    role,
    tool,
)
from tests.support.model_server import KEY, Call, ModelServer, Reply, call, error


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


HELLO = ModelRequest([Message("Hello.")])
SUM = ModelRequest([Message("Be exact.", role="system"), Message("Add 1 and 2.")], [add])
WRITTEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def after(request, response, *results):
    """The next request of a tool loop."""
    turn = Message(
        response.content, role="assistant", tool_calls=response.tool_calls, extra=response.extra
    )
    pairs = zip(response.tool_calls, results, strict=True)
    answers = [Message(result, role="tool", tool_call_id=each.id) for each, result in pairs]
    return ModelRequest([*request.messages, turn, *answers], request.tools)


async def answer(client, request=HELLO):
    """The response, asked for as the runtime would."""
    if client.stream is None:
        return await client.complete(request)
    return [item async for item in client.stream(request)][-1]


class Fixtures:
    client_class = None

    @pytest.fixture
    def server(self, monkeypatch):
        with ModelServer() as server:
            monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            yield server

    @pytest.fixture
    def make(self, server):
        """Makes clients of a model that no other test has, since a process remembers each."""
        name = f"model-{uuid.uuid4().hex}"
        where = {"base_url": server.base_urls[self.client_class.provider]}
        return lambda model=name, **options: self.client_class(model, **where | options)

    @pytest.fixture(params=[True, False], ids=["streamed", "whole"])
    def streams(self, request):
        return request.param

    @pytest.fixture
    def client(self, make, streams):
        return make(stream=streams)


class ConversationContract(Fixtures):
    async def test_a_tool_loop_goes_both_ways(self, server, client):
        server.script += [Reply("On it.", [call("add", a=1, b=2), call("add", a=3, b=4)]), "三。"]
        first = await answer(client, SUM)
        assert (first.content, first.finish_reason) == ("On it.", "tool_calls")
        assert [each.arguments for each in first.tool_calls] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
        second = await answer(client, after(SUM, first, 3, {"sum": "七"}))
        assert (second.content, second.finish_reason) == ("三。", "stop")
        usage = second.usage
        assert (usage.input_tokens, usage.output_tokens, usage.cost) == (10, 5, None)
        assert server.requests[1].tools == ["add"]
        assert server.requests[1].turns == [
            ("system", "Be exact."),
            ("user", "Add 1 and 2."),
            ("assistant", "On it."),
            ("tool", "3"),
            ("tool", '{"sum":"七"}'),
        ]

    async def test_text_arrives_in_pieces_and_reasoning_is_not_among_them(self, server, make):
        server.script += [Reply("one two three", reasoning="Let me see.")]
        *deltas, response = [item async for item in make().stream(HELLO)]
        assert [each.text for each in deltas] == ["one", " two", " three"]
        assert response.content == "one two three"

    @pytest.mark.parametrize("broken", ['{"a": 1,', "[1, 2]", '{"a": NaN}', "[" * 100_000], ids=len)
    async def test_broken_arguments_are_reported_and_never_resent(self, server, client, broken):
        server.script += [Call("add", broken), "Sorry."]
        first = await answer(client, SUM)
        assert first.tool_calls[0].arguments == {}
        assert first.tool_calls[0].extra["invalid_arguments"]
        await answer(client, after(SUM, first, "Wrong arguments."))
        assert "invalid_arguments" not in str(server.requests[1].body)

    async def test_a_call_without_arguments_is_valid(self, server, client):
        server.script += [Call("add", "")]
        (made,) = (await answer(client, SUM)).tool_calls
        assert (made.arguments, made.extra) == ({}, {})

    async def test_a_call_cut_off_by_the_token_limit_is_invalid(self, server, client):
        server.script += [Reply(calls=[call("add", a=1, b=2), Call("add", "")], truncated=True)]
        response = await answer(client, SUM)
        whole, cut = response.tool_calls
        assert (response.finish_reason, whole.extra) == ("length", {})
        assert "token limit" in cut.extra["invalid_arguments"]

    async def test_silence_is_a_reply_and_is_not_sent_back(self, server, client):
        server.script += ["", "Yes."]
        silence = await answer(client)
        assert (silence.content, silence.finish_reason) == ("", "stop")
        await answer(client, ModelRequest([*after(HELLO, silence).messages, Message("There?")]))
        assert server.requests[1].turns == [("user", "Hello."), ("user", "There?")]

    async def test_reasoning_goes_back_only_to_the_service_that_sent_it(
        self, server, make, streams
    ):
        server.script += [Reply(calls=[call("add")], reasoning="A private thought."), "3", "3"]
        client = make(stream=streams)
        request = after(SUM, await answer(client, SUM), 3)
        await answer(client, request)
        await answer(make(base_url=client.base_url.replace("127.0.0.1", "localhost")), request)
        assert ["A private thought." in str(r.body) for r in server.requests[1:]] == [True, False]

    async def test_text_with_a_lone_surrogate_can_be_sent(self, server, make):
        server.script += ["Fine."]
        await answer(make(), ModelRequest([Message("half \ud83d, whole 😀")]))
        assert server.requests[0].last == "half ?, whole 😀"

    async def test_an_image_that_no_provider_reads_becomes_a_note(self, server, make):
        server.script += ["Fine."]
        await answer(make(), ModelRequest([Message([image_part(b"<svg/>", "image/svg+xml")])]))
        assert "image/svg+xml, which cannot be shown" in server.requests[0].last

    async def test_a_refused_forced_call_is_asked_for_in_words_and_checked(self, server, client):
        refusal = error(400, "The tool_choice parameter does not support object in thinking mode")
        server.script += [refusal, "It is 3.", call("add", a=1, b=2), call("add", a=1, b=2)]
        forced = ModelRequest(SUM.messages, [add], "add")
        response = await answer(client, forced)
        assert response.tool_calls[0].name == "add"
        assert response.usage.input_tokens == 20
        assert server.requests[1].last == "Reply by calling the tool add."
        await answer(client, forced)
        assert ["tool_choice" in each.body for each in server.requests] == [True, *[False] * 3]

    async def test_asking_again_is_bounded_and_all_of_it_is_charged(self, server, make):
        server.script += [error(400, "tool_choice is not supported"), "No.", "No.", "Never."]
        response = await answer(make(), ModelRequest(SUM.messages, [add], "required"))
        assert (response.content, response.usage.output_tokens) == ("Never.", 15)

    async def test_an_agent_asks_again_for_a_call_hidden_in_reasoning(self, server, client):
        server.script += [Reply(reasoning=WRITTEN_CALL), call("add", a=5, b=6), "It is 11."]
        async with AgentTeam(roles=[SwarmRole("adder", model_client=client, tools=[add])]) as team:
            assert (await team.run("adder", "Add 5 and 6.")).output == "It is 11."
        assert server.requests[-1].results == ["11"]

    async def test_reasoning_survives_a_restart(self, server, client, tmp_path):
        async def run():
            roles = [SwarmRole("adder", model_client=client, tools=[add])]
            async with AgentTeam(roles=roles, store=f"sqlite:///{tmp_path}/team.db") as team:
                return (await team.run("adder", "Add 5 and 6.", agent_id="job")).output

        thinking = Reply(calls=[call("add", a=5, b=6)], reasoning="I had better use the tool.")
        server.script += [thinking, error(402, "No credit"), "It is 11."]
        with pytest.raises(SetupError):
            await run()
        assert await run() == "It is 11."
        assert server.requests[2].body == server.requests[1].body
        assert thinking.reasoning in str(server.requests[2].body)

    async def test_a_call_written_as_text_runs_only_by_opt_in(self, server, make):
        text = f"Adding. {WRITTEN_CALL}\n{WRITTEN_CALL}\nThe result is 4. {WRITTEN_CALL}"
        server.script += [text, text, Reply(reasoning=WRITTEN_CALL)]
        assert (await answer(make(), SUM)).tool_calls == []
        parsed = await answer(make(text_tool_calls=True), SUM)
        assert (parsed.content, parsed.finish_reason) == ("Adding.", "tool_calls")
        assert [each.arguments for each in parsed.tool_calls] == [{"a": 1, "b": 2}] * 2
        hidden = await answer(make(text_tool_calls=True), SUM)
        assert (hidden.content, len(hidden.tool_calls)) == ("", 1)

    async def test_a_union_at_the_top_of_a_schema_becomes_one_object(self, server, make):
        class Cat(pydantic.BaseModel):
            kind: Literal["cat"]

        class Dog(pydantic.BaseModel):
            kind: Literal["dog"]
            tricks: int

        schema = pydantic.TypeAdapter(Cat | Dog).json_schema()
        server.script += ["Fine."]
        await answer(make(), ModelRequest(HELLO.messages, [Tool("pet", "", schema, None)]))
        (sent,) = server.requests[0].body["tools"]
        sent = sent.get("input_schema") or sent["function"]["parameters"]
        assert sent["type"] == "object"
        assert not sent.keys() & {"anyOf", "required"}
        assert [each["const"] for each in sent["properties"]["kind"]["anyOf"]] == ["cat", "dog"]
        assert "tricks" in sent["properties"]
        assert "anyOf" in schema

    async def test_a_transcript_from_another_provider_is_accepted(self, server, make):
        foreign = {"other@host": {"thought_signature": "x"}}
        made = ToolCall("functions.add:0", "add", {"a": 1}, foreign)
        step = [
            Message("", role="assistant", tool_calls=[made], extra=foreign),
            Message("", role="tool", tool_call_id=made.id),
        ]
        server.script += ["Fine."]
        await answer(make(), ModelRequest([Message("Go."), *step, *step], [add]))
        assert len(server.requests[0].results) == 2
        assert "thought_signature" not in str(server.requests[0].body)


class OptionsContract(Fixtures):
    async def test_a_name_and_the_usual_variables_are_enough(self, server):
        @role(name="asker")
        async def asker(profile, state, ctx):
            return {"output": (await ctx.call_model(HELLO)).content}

        server.script += ["Hi."]
        name = f"{self.client_class.provider}:org/small:8b"
        async with AgentTeam(roles=[asker], default_model_client=name) as team:
            result = await team.run("asker", "Go.")
        assert (result.output, result.usage.total_tokens) == ("Hi.", 15)
        assert server.requests[0].body["model"] == "org/small:8b"
        assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"

    async def test_options_that_arrive_as_text_take_effect(self, server, make):
        client = make(
            stream="false",
            max_tokens="77",
            temperature="0",
            api_key=" sk-from-a-file\r\n",
            prices={"input": "2", "output": "10"},
            headers={"X-Team": 7},
            extra_body={"top_p": 0.5},
        )
        server.script += [Reply("Hi.", input_tokens=1_000_000, output_tokens=500_000)]
        assert (await answer(client)).usage.cost == 7
        (sent,) = server.requests
        assert sent.body.items() >= {"max_tokens": 77, "temperature": 0, "top_p": 0.5}.items()
        assert "stream" not in sent.body
        assert sent.headers["x-team"] == "7"
        assert sent.headers["authorization"] == "Bearer sk-from-a-file"

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("base_url", ""),
            ("rpm", 0),
            ("rpm", "fast"),
            ("rpm", True),
            ("max_tokens", 1.5),
            ("timeout", "nan"),
            ("stream", "perhaps"),
            ("prices", {"input": 1}),
            ("headers", "X: 1"),
            ("extra_body", {"stream": True}),
        ],
    )
    def test_a_wrong_option_is_refused_by_name(self, make, name, value):
        with pytest.raises(ConfigError, match=f"option {name} must be"):
            make(**{name: value})

    async def test_an_empty_key_is_not_replaced_by_the_usual_one(self, server, make):
        server.script += ["Hi."]
        await answer(make(api_key=""))
        assert KEY not in str(server.requests[0].headers)

    async def test_options_in_the_wrong_place_are_refused(self, server):
        provider = self.client_class.provider
        with pytest.raises(ConfigError, match="Put rpm under `model`"):
            misplaced = {f"model-{provider}": {"rpm": 5}}
            await AgentTeam(default_model_client=f"{provider}:m", plugin_config=misplaced).start()

    async def test_a_reply_with_no_usage_is_still_charged(self, server, client):
        server.script += [Reply("word " * 80, input_tokens=0, output_tokens=0)]
        content = [{"type": "text", "text": "word " * 800}, image_part(bytes(90_000))]
        usage = (await answer(client, ModelRequest([Message(content)]))).usage
        assert 1000 <= usage.input_tokens < 1200
        assert usage.output_tokens == 100

    async def test_clients_share_a_connection_until_the_last_is_closed(self, server, make):
        server.script = lambda request: "Hi."
        first, second = make(stream=False), make("another", stream=False)
        await answer(first)
        await answer(second)
        await first.close()
        await answer(second)
        await second.close()
        await answer(first)
        ports = [each.port for each in server.requests]
        assert ports[0] == ports[1] == ports[2] != ports[3]

    @pytest.mark.filterwarnings("error")
    def test_a_client_works_on_one_loop_after_another(self, server, make):
        server.script = lambda request: "Hi."
        client = make()
        assert [asyncio.run(answer(client)).content for _ in range(2)] == ["Hi.", "Hi."]

    def test_making_a_client_does_not_import_its_sdk(self, server):
        provider = self.client_class.provider
        script = (
            f"import sys; from jianmu_model_{provider} import {self.client_class.__name__} as C; "
            f"C('m'); sys.exit({provider!r} in sys.modules)"
        )
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0
