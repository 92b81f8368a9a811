"""Every stock model client, through its whole suite, against a server on loopback."""

import contextlib

import pytest

from jianmu_core import AgentRuntime
from jianmu_testing import ModelClientContract
from tests.support.model_server import Call, ModelServer, Reply, error


def on_the_wire(response):
    if response is None:
        return error(401, "The key is wrong.")
    return Reply(
        response.content,
        [Call(each.name, each.arguments) for each in response.tool_calls],
        input_tokens=response.usage.input_tokens,
        output_tokens=response.usage.output_tokens,
    )


class TestStockClients(ModelClientContract):
    @pytest.fixture(params=["openai", "anthropic"])
    def answering(self, request):
        with contextlib.ExitStack() as servers:

            def make(response):
                server = servers.enter_context(ModelServer(lambda _: on_the_wire(response)))
                return AgentRuntime().resolve_model(server.model(request.param))

            yield make
