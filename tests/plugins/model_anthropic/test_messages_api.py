"""What is particular to the Messages API."""

import dataclasses
import re

import pytest

from jianmu_core import (
    Message,
    ModelError,
    ModelRequest,
    SetupError,
    ToolCall,
    image_part,
    text_part,
)
from jianmu_model_anthropic import AnthropicClient
from tests.support.model_server import Raw, Reply, call, error
from tests.support.provider_contract import HELLO, SUM, Fixtures, add, after, answer

USE = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1, "b": 2}}
VOID = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")


def whole(*content, stop_reason="end_turn", **usage):
    return Raw({"content": content, "stop_reason": stop_reason, "usage": usage})


def thoughts(request):
    blocks = [block for turn in request.body["messages"] for block in turn["content"]]
    return [block["thinking"] for block in blocks if block["type"] == "thinking"]


class TestMessages(Fixtures):
    client_class = AnthropicClient

    async def test_a_turn_goes_back_with_its_blocks_in_their_order(self, server, make):
        content = [
            {"type": "thinking", "thinking": "", "signature": "one"},
            text_part("First. "),
            USE,
            {"type": "redacted_thinking", "data": "sealed"},
            text_part("Second."),
            {**USE, "id": "toolu_2"},
        ]
        server.script += [whole(*content, stop_reason="tool_use"), "Done."]
        first = await answer(make(), SUM)
        await answer(make(), after(SUM, first, 3, 3))
        assert server.requests[1].body["messages"][1]["content"] == content

    async def test_streamed_thinking_keeps_its_signature(self, server, make):
        server.script += [Reply(calls=[call("add")], reasoning="Let me see."), "Done."]
        await answer(make(), after(SUM, await answer(make(), SUM), 3))
        block = server.requests[1].body["messages"][1]["content"][0]
        assert block == {"type": "thinking", "thinking": "Let me see.", "signature": "signed"}

    async def test_text_that_middleware_removed_is_not_kept_beside_the_thinking(self, server, make):
        server.script += [Reply("The PIN is 4711.", [call("add")], "Hm."), "Done."]
        redacted = dataclasses.replace(await answer(make(), SUM), content="The PIN is [hidden].")
        await answer(make(), after(SUM, redacted, 3))
        assert "4711" not in f"{redacted} {server.requests[1].body}"

    async def test_thinking_that_a_changed_history_voided_is_left_out_for_good(
        self, server, client
    ):
        old, new = (Reply(calls=[call("add")], reasoning=text) for text in ("old", "new"))
        server.script += [old, VOID, new, "Done.", "Done."]
        second = after(SUM, await answer(client, SUM), 3)
        await answer(client, after(second, await answer(client, second), 3))
        await answer(client, second)
        assert [thoughts(r) for r in server.requests[1:]] == [["old"], [], ["new"], ["old"]]

    async def test_a_request_is_repaired_only_once(self, server, make):
        server.script += [VOID, VOID]
        with pytest.raises(SetupError, match="Invalid `signature`"):
            await answer(make())

    async def test_results_and_mail_share_a_turn_with_images_and_errors(self, server, make):
        calls = [ToolCall("a", "add"), ToolCall("b", "add")]
        messages = [
            Message("Go."),
            Message(" ", role="assistant", tool_calls=calls),
            Message([image_part(b"png")], role="tool", tool_call_id="a"),
            Message("It failed.", role="tool", tool_call_id="b", metadata={"is_error": True}),
            Message("New mail."),
        ]
        server.script += ["Seen."]
        await answer(make(), ModelRequest(messages, [add]))
        image, failure, mail = server.requests[0].body["messages"][2]["content"]
        source = {"type": "base64", "media_type": "image/png", "data": "cG5n"}
        assert image["content"] == [{"type": "image", "source": source}]
        assert (image.get("is_error"), failure["is_error"]) == (None, True)
        assert mail == text_part("New mail.")

    async def test_call_ids_are_made_plain_and_unique(self, server, make):
        step = [
            Message("", role="assistant", tool_calls=[ToolCall("functions.add:0", "add")]),
            Message("3", role="tool", tool_call_id="functions.add:0"),
        ]
        server.script += ["Done."]
        await answer(make(), ModelRequest([Message("Go."), *step * 3], [add]))
        ids = {turn["content"][0]["id"] for turn in server.requests[0].body["messages"][1::2]}
        assert len(ids) == 3
        assert all(re.fullmatch(r"[\w-]+", each) for each in ids)

    @pytest.mark.parametrize("role", ["system", "assistant"])
    async def test_a_conversation_always_ends_with_the_user(self, server, make, role):
        server.script += ["Hi."]
        await answer(make(), ModelRequest([Message("Hello.", role=role)]))
        assert server.requests[0].turns[-1] == ("user", "Continue.")

    @pytest.mark.parametrize(
        ("choice", "sent"),
        [
            ("none", {"type": "none"}),
            ("required", {"type": "any"}),
            ("add", {"type": "tool", "name": "add"}),
        ],
    )
    async def test_tool_choice_is_sent(self, server, make, choice, sent):
        server.script += ["Hi."]
        await answer(make(), ModelRequest(HELLO.messages, [add], choice))
        assert server.requests[0].body["tool_choice"] == sent

    @pytest.mark.parametrize(
        ("given", "reason", "runnable"),
        [
            ("tool_use", "tool_calls", 1),
            ("refusal", "refusal", 0),
            ("max_tokens", "length", 0),
            ("model_context_window_exceeded", "length", 0),
        ],
    )
    async def test_only_a_finished_call_can_run(self, server, make, given, reason, runnable):
        server.script += [whole(USE, stop_reason=given)]
        response = await answer(make(), SUM)
        assert response.finish_reason == reason
        assert sum(not each.extra for each in response.tool_calls) == runnable

    async def test_a_reply_that_failed_its_schema_is_thrown_away(self, server, make):
        server.script += [whole(USE, stop_reason="schema_enforcement_failed")]
        with pytest.raises(ModelError, match="did not match its schema"):
            await answer(make(max_retries=0), SUM)

    async def test_cached_tokens_count_as_input_at_their_own_prices(self, server, make):
        cached = {"cache_read_input_tokens": 800, "cache_creation_input_tokens": 150}
        server.script += [whole(input_tokens=50, output_tokens=7, **cached)]
        prices = {"input": 10, "output": 100, "cached_input": 1, "cache_write": 20}
        spent = (await answer(make(prices=prices))).usage
        assert (spent.input_tokens, spent.output_tokens) == (1000, 7)
        assert spent.cost == pytest.approx((500 + 700 + 800 + 3000) / 1e6)

    async def test_only_anthropic_itself_is_asked_to_cache(self, server, make, monkeypatch):
        server.script = lambda request: "Hi."
        await answer(make())
        monkeypatch.setattr(AnthropicClient, "default_url", server.url)
        await answer(make())
        await answer(make(extra_body={"cache_control": None}))
        assert ["cache_control" in each.body for each in server.requests] == [False, True, False]
