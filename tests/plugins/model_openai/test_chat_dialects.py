"""What is particular to Chat Completions, and to the servers that bend it."""

import json
from typing import Literal

import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jianmu_core import Message, ModelError, ModelRequest, Tool, image_part, text_part, tool
from jianmu_model_openai import OpenAIClient
from tests.support.model_server import Raw, call, chunk, error
from tests.support.provider_contract import HELLO, SUM, Fixtures, add, after, answer


def whole(finish_reason="stop", usage=None, **message):
    return Raw({"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage})


def streamed(*deltas):
    return Raw(events=[*(chunk(**delta) for delta in deltas), chunk("stop"), "[DONE]"])


class Folder(pydantic.BaseModel):
    title: Literal["root"]
    mode: Literal[1, 2]
    children: list["Folder"]


@tool
def make_folder(folder: Folder, corner: tuple[int, int]) -> None:
    """Make a folder."""


class TestChatCompletions(Fixtures):
    client_class = OpenAIClient

    async def test_reasoning_and_signatures_go_back_unchanged(self, server, client, streams):
        signed = {"google": {"thought_signature": "c2ln"}}
        made = {"id": "1", "function": {"name": "add", "arguments": "{}"}, "extra_content": signed}
        pieces = [{"reasoning_content": "Think"}, {"reasoning_content": "ing."}]
        reply = whole(reasoning_content="Thinking.", tool_calls=[made], annotations=[])
        server.script += [streamed(*pieces, {"tool_calls": [made]}) if streams else reply, "3"]
        first = await answer(client, SUM)
        assert first.finish_reason == "tool_calls"
        await answer(client, after(SUM, first, 3))
        assert server.requests[1].body["messages"][2] == {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Thinking.",
            "tool_calls": [{**made, "type": "function"}],
        }

    async def test_streamed_reasoning_blocks_are_whole_with_their_signatures(self, server, make):
        def piece(**fields):
            return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}

        sealed = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
        pieces = [piece(text="a"), piece(text="b"), piece(signature="s")]
        server.script += [streamed(*pieces, {"reasoning_details": [sealed, sealed]})]
        (fields,) = (await answer(make())).extra.values()
        joined = piece(text="ab", signature="s")["reasoning_details"]
        assert fields["reasoning_details"] == [*joined, sealed, sealed]

    async def test_images_of_results_follow_the_last_result(self, server, make):
        server.script += [[call("add"), call("add")], "Seen."]
        first = await answer(make(), SUM)
        await answer(make(), after(SUM, first, [text_part("Chart"), image_part(b"png")], "3"))
        *_, one, two, images = server.requests[1].body["messages"]
        assert (one["content"].splitlines()[0], two["content"]) == ("Chart", "3")
        assert images["role"] == "user"
        assert images["content"][1]["image_url"] == {"url": "data:image/png;base64,cG5n"}

    @pytest.mark.parametrize(
        ("choice", "sent"),
        [
            ("none", "none"),
            ("required", "required"),
            ("add", {"type": "function", "function": {"name": "add"}}),
        ],
    )
    async def test_tool_choice_is_sent(self, server, make, choice, sent):
        server.script += ["Hi."]
        await answer(make(), ModelRequest(HELLO.messages, [add], choice))
        assert server.requests[0].body["tool_choice"] == sent

    @pytest.mark.parametrize(
        ("reply", "reason", "content"),
        [
            (whole("length", content="Once upon"), "length", "Once upon"),
            (whole("content_filter", content=None), "refusal", ""),
            (whole(content=None, refusal="I cannot."), "refusal", "I cannot."),
            (streamed({"refusal": "I can"}, {"refusal": "not."}), "refusal", "I cannot."),
            (whole("tool_calls", content="Hi.", tool_calls=[]), "stop", "Hi."),
            (whole(content=[{"type": "thinking"}, text_part("Hi.")]), "stop", "Hi."),
        ],
    )
    async def test_the_finish_reason_is_one_of_four(self, server, make, reply, reason, content):
        server.script += [reply]
        response = await answer(make())
        assert (response.finish_reason, response.content) == (reason, content)

    @pytest.mark.parametrize(
        "reply",
        [
            Raw({"choices": []}),
            Raw({"error": {"code": 502, "message": "Upstream failed"}}),
            whole("insufficient_system_resource", content="Half"),
            Raw(events=[chunk(content="Half")]),
        ],
    )
    async def test_a_failure_sent_with_status_200_is_a_failure(self, server, make, reply):
        server.script += [reply]
        with pytest.raises(ModelError):
            await answer(make(max_retries=0))

    async def test_cached_and_thinking_tokens_are_charged_at_their_prices(self, server, make):
        usage = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100}
        usage["prompt_tokens_details"] = {"cached_tokens": 800}
        server.script += [whole(content="Hi.", usage=usage)]
        spent = (await answer(make(prices={"input": 10, "output": 100, "cached_input": 1}))).usage
        assert (spent.input_tokens, spent.output_tokens) == (1000, 100)
        assert spent.cost == pytest.approx((200 * 10 + 800 + 100 * 100) / 1e6)

    async def test_fields_that_a_server_refuses_are_learnt_once(self, server, make):
        server.script += [
            error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
            error(422, "Extra inputs are not permitted: stream_options"),
            "Hi.",
            "Hi.",
        ]
        await answer(make(max_tokens=50))
        await answer(make(max_tokens=50))
        last = server.requests[-1].body
        assert last.keys() == {"model", "messages", "stream", "max_completion_tokens"}

    @pytest.mark.parametrize(
        ("complaint", "stand_in"),
        [
            ("The `reasoning_content` must be passed back", '"reasoning_content": ""'),
            ("Function call is missing a thought_signature", "skip_thought_signature_validator"),
        ],
    )
    async def test_a_thinking_model_takes_over_from_another(
        self, server, make, complaint, stand_in
    ):
        server.script += [call("add"), error(400, complaint), "3"]
        request = after(SUM, await answer(make("earlier"), SUM), 3)
        assert (await answer(make(), request)).content == "3"
        assert [stand_in in json.dumps(each.body) for each in server.requests[1:]] == [False, True]

    async def sent_schema(self, server, client, offered):
        server.script += ["Hi."]
        await answer(client, ModelRequest(HELLO.messages, [offered]))
        return server.requests[-1].body["tools"][0]["function"]["parameters"]

    async def test_a_schema_keeps_its_references_and_every_array_has_items(self, server, make):
        sent = await self.sent_schema(server, make(), make_folder)
        assert sent["$defs"] == make_folder.parameters["$defs"]
        assert sent["properties"]["corner"]["items"] == {}
        assert "items" not in make_folder.parameters["properties"]["corner"]

    async def test_gemini_gets_a_schema_without_references(self, server, make):
        sent = await self.sent_schema(server, make("google/gemini-pro"), make_folder)
        assert not any(word in json.dumps(sent) for word in ("$", "const", "additional", "prefix"))
        assert sent["properties"]["folder"]["properties"] == {
            "title": {"type": "string", "enum": ["root"]},
            "mode": {"type": "integer", "description": "One of [1,2]."},
            "children": {"type": "array", "items": {"type": "object"}},
        }

    async def test_inlining_references_cannot_explode(self, server, make):
        def level(n):
            return {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}}

        schema = {**level(-1), "$defs": {str(n): level(n) for n in range(40)}}
        sent = await self.sent_schema(server, make("gemini"), Tool("deep", "", schema, None))
        assert len(json.dumps(sent)) < 20_000


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    calls=st.lists(
        st.tuples(st.sampled_from("fg"), st.dictionaries(st.text(max_size=2), st.integers())),
        min_size=1,
        max_size=4,
    ),
    ids=st.sampled_from(["first", "every", "never", "same"]),
    indexes=st.sampled_from(["own", "zero", "never"]),
    repeats_name=st.booleans(),
    interleaves=st.booleans(),
    size=st.integers(1, 30),
)
def test_streamed_calls_stay_apart_however_a_server_labels_them(
    calls, ids, indexes, repeats_name, interleaves, size
):
    assume(ids != "same" or indexes == "own")
    fragments = []
    for number, (name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        for start in range(0, len(text), size):
            call_id = {"every": f"id{number}", "first": not start and f"id{number}", "same": "id"}
            function = {"name": name if repeats_name or not start else None}
            fragment = {
                "id": call_id.get(ids) or None,
                "index": {"own": number, "zero": 0}.get(indexes),
                "function": {**function, "arguments": text[start : start + size]},
            }
            fragments.append((start, fragment))
    if interleaves and (indexes == "own" or ids == "every"):
        fragments.sort(key=lambda each: each[0])
    client = OpenAIClient("m", base_url="http://127.0.0.1")
    exchange = client.exchange(ModelRequest([Message("Go.")]), True, set())
    for event in [*(chunk(tool_calls=[each]) for _, each in fragments), chunk("tool_calls")]:
        exchange.feed(event)
    response, _ = exchange.read(exchange.assembled())
    assert [(each.name, each.arguments) for each in response.tool_calls] == calls
    assert not any(each.extra for each in response.tool_calls)
    assert len({each.id for each in response.tool_calls}) == len(calls)
