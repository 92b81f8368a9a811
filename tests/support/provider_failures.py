"""How both model clients must meet errors and rate limits."""

import asyncio
import email.utils
import socket
import threading
import time
import traceback

import pytest

from jianmu_core import AgentTeam, ModelDelta, ModelError, SetupError, role
from tests.support.model_server import KEY, ModelServer, Raw, Reply, error
from tests.support.provider_contract import HELLO, Fixtures, answer

SOON = {"retry-after-ms": "1"}


class FailuresContract(Fixtures):
    @pytest.mark.parametrize(
        ("response", "cause"),
        [
            (error(401, "Incorrect API key"), "Incorrect API key. Check api_key or .*_API_KEY"),
            (error(404, "The model does not exist"), "does not exist. Check the model's name"),
            (error(400, "temperature is not supported"), "temperature is not supported"),
            (Raw([{"error": {"message": "API key not valid"}}], 400), "400: API key not valid"),
            (error(402, "Insufficient Balance"), "Add credit"),
            (error(429, "Over quota", type="insufficient_quota"), "Add credit"),
            (error(429, "Over", details={"error_code": "enforced_spend_limit_reached"}), "credit"),
            (error(429, "Daily limit", {"retry-after": "86400"}), "longer than max_wait"),
            (Raw("<html>Welcome</html>"), "not a whole reply of a model. Check base_url"),
            (Raw({"status": "ok"}), "not a whole reply of a model"),
        ],
    )
    async def test_what_needs_a_person_fails_at_once(self, server, client, response, cause):
        server.script += [response]
        with pytest.raises(SetupError, match=cause):
            await answer(client)
        assert len(server.requests) == 1

    async def test_a_missing_key_is_named_before_anything_is_sent(self, server, monkeypatch):
        (variable, *_), provider = self.client_class.key_variables, self.client_class.provider
        monkeypatch.setattr(self.client_class, "default_url", server.base_urls[provider])
        monkeypatch.setenv(variable, "")
        with pytest.raises(SetupError, match=f"needs a key. Set {variable}"):
            await answer(self.client_class("hosted"))
        assert server.requests == []

    async def test_another_server_needs_no_key(self, server, make, monkeypatch):
        monkeypatch.delenv(self.client_class.key_variables[0])
        server.script += ["Hi.", error(401, "No key")]
        assert (await answer(make())).content == "Hi."
        with pytest.raises(SetupError, match="Set api_key"):
            await answer(make())

    @pytest.mark.parametrize("url", ["127.0.0.1:{}", "ftp://127.0.0.1:{}", "http://127.0.0.1:x{}"])
    async def test_a_malformed_url_is_named(self, server, make, url):
        with pytest.raises(SetupError, match="must look like https://"):
            await answer(make(base_url=url.format(server.url.rpartition(":")[2])))

    async def test_a_wrong_path_is_named(self, server, make):
        with pytest.raises(SetupError, match=r"/wrong: HTTP 404.*_BASE_URL"):
            await answer(make(base_url=f"{server.url}/wrong"))

    async def test_a_server_that_never_answered_is_a_wrong_url(self, make, streams):
        with socket.socket() as reserved, pytest.raises(SetupError, match="could not connect"):
            reserved.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
            await answer(make(base_url=url, stream=streams))

    async def test_a_server_that_has_answered_may_come_back(self, make):
        with ModelServer(["Hi.", Raw("<html>Back soon</html>")]) as own:
            client = make(base_url=own.base_urls[self.client_class.provider], max_retries=0)
            await answer(client)
            with pytest.raises(ModelError, match="not a whole reply"):
                await answer(client)

    async def test_an_error_shows_no_secret_and_no_control_character(self, server, make):
        server.script += [error(401, f"Bad key {KEY}\x1b[2J and token-12345678" + "!" * 9000)]
        url = make().base_url.replace("//", "//me:hunter2@")
        with pytest.raises(SetupError) as raised:
            await answer(make(base_url=url, headers={"X-Token": "token-12345678"}))
        shown = "".join(traceback.format_exception(raised.type, raised.value, None))
        assert not any(secret in shown for secret in (KEY, "hunter2", "token-1", "\x1b"))
        assert len(shown) < 1000

    async def test_a_key_that_cannot_be_sent_is_not_shown(self, server, make):
        with pytest.raises(SetupError, match="character that HTTP does not allow") as raised:
            await answer(make(api_key="sk-one\ntwo"))
        assert "sk-one" not in str(raised.value)

    @pytest.mark.parametrize(
        "response",
        [
            error(400, "Too long", code="context_length_exceeded"),
            error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
            error(400, "This model's maximum context length is 4096 tokens"),
            error(413, "Request exceeds the maximum size"),
            error(429, "Request too large for gpt on tokens per min (TPM)"),
        ],
    )
    async def test_a_prompt_that_is_too_long_says_so(self, server, make, response):
        server.script += [response]
        with pytest.raises(ModelError) as raised:
            await answer(make())
        assert raised.value.context_overflow

    async def test_a_passing_fault_is_retried_a_bounded_number_of_times(self, server, client):
        faults = [error(500, "Oops", SOON), error(529, "Busy", SOON), Raw("Gateway", 502, SOON)]
        server.script += [*faults, "Hi.", *faults, error(503, "Still down", SOON)]
        assert (await answer(client)).content == "Hi."
        with pytest.raises(ModelError, match="503: Still down"):
            await answer(client)

    @pytest.mark.parametrize(
        "response",
        [Reply("one two", cut_after=3), Raw('{"cho', headers={"Content-Type": "application/json"})],
    )
    async def test_a_broken_reply_is_never_taken_as_whole(self, server, make, streams, response):
        server.script += [response]
        with pytest.raises(ModelError):
            await answer(make(stream=streams, max_retries=0))

    async def test_streamed_text_is_voided_before_a_retry(self, server, make):
        server.script += [Reply("one two three", cut_after=3), "four"]
        *deltas, response = [item async for item in make().stream(HELLO)]
        assert deltas[0] == ModelDelta("one")
        assert deltas[-2:] == [ModelDelta(reset=True), ModelDelta("four")]
        assert response.content == "four"

    async def test_an_error_inside_a_stream_is_read_like_any_other(self, server, make):
        def failing(kind):
            return Raw(events=[error(0, "It failed", type=kind).body])

        server.script += [failing("overloaded_error"), failing("invalid_request_error")]
        with pytest.raises(ModelError, match="It failed"):
            await answer(make(max_retries=0))
        with pytest.raises(SetupError, match="It failed"):
            await answer(make())

    async def test_a_server_that_hangs_times_out(self, server, make, streams):
        released = threading.Event()
        server.script += [lambda request: released.wait() and "Late."]
        with pytest.raises(ModelError, match="within the timeout"):
            await answer(make(stream=streams, timeout=0.5, max_retries=0))
        released.set()

    async def test_a_rate_limit_is_waited_out_and_is_no_failure(self, server, make):
        server.script += [*[error(429, "Slow down", SOON)] * 6, "Hi."]
        assert (await answer(make(max_retries=0))).content == "Hi."

    async def test_retry_after_may_be_a_date(self, server, make):
        tomorrow = email.utils.formatdate(time.time() + 86400, usegmt=True)
        server.script += [error(429, "Slow down", {"retry-after": tomorrow})]
        with pytest.raises(SetupError, match="longer than max_wait"):
            await answer(make())

    async def test_retry_after_holds_back_every_client_of_the_model(self, server, make, caplog):
        server.script += [error(429, "Slow down", {"retry-after": "600"}), "Hi."]
        first = asyncio.create_task(answer(make()))
        while "Waiting 600.0 s for the rate limit" not in caplog.text:
            await asyncio.sleep(0.005)
        second = asyncio.create_task(answer(make()))
        await answer(make("another"))
        await self._still_waiting(first, second)
        assert len(server.requests) == 2

    async def test_rpm_is_shared_by_the_clients_of_a_process(self, server, make):
        server.script = lambda request: "Hi."
        await answer(make(rpm=2))
        await asyncio.to_thread(asyncio.run, answer(make(rpm=2)))
        await self._still_waiting(asyncio.create_task(answer(make(rpm=2))))
        assert len(server.requests) == 2

    async def _still_waiting(self, *tasks):
        done, _ = await asyncio.wait(tasks, timeout=0.2)
        assert not done
        for task in tasks:
            task.cancel()

    async def test_held_work_is_resumed_once_the_key_is_fixed(self, server, tmp_path, monkeypatch):
        @role(name="asker")
        async def asker(profile, state, ctx):
            return {"output": (await ctx.call_model(HELLO)).content}

        async def run():
            model, store = f"{self.client_class.provider}:m", f"sqlite:///{tmp_path}/team.db"
            async with AgentTeam(roles=[asker], default_model_client=model, store=store) as team:
                return (await team.run("asker", "Go.", agent_id="job")).output

        server.script += [error(401, f"Incorrect key {KEY}"), "Hi."]
        with pytest.raises(SetupError, match="Incorrect key"):
            await run()
        monkeypatch.setenv(self.client_class.key_variables[0], "sk-corrected")
        assert await run() == "Hi."
        assert server.requests[1].headers["authorization"] == "Bearer sk-corrected"
        assert not any(
            KEY.encode() in file.read_bytes()
            for file in tmp_path.glob("team.db*")
            if file.is_file()
        )
