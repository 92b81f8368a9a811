"""A real model on llama.cpp, through both plugins. This proves the protocols and the loop.

The model is far too small to lead a team, so it gets one tool and one question.
"""

import json

import pytest

from jianmu_core import Message, ModelDelta, ModelError, ModelRequest
from jianmu_model_anthropic import AnthropicClient
from jianmu_model_openai import OpenAIClient
from tests.support import jianmu, llama

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1200)]

PROJECT = """\
model: {use: "${PROVIDER}:smol", stream: "${STREAM}", temperature: 0, max_tokens: 80}
roles:
  forecaster:
    system_prompt: You are a helpful assistant.
    runtime_tool_names: []
    tools: ["weather:get_weather"]
"""
TOOLS = '''\
from pathlib import Path

from jianmu_core import tool


@tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    with Path(__file__).with_name("calls.txt").open("a") as calls:
        print(city, file=calls)
    return f"It is 37 degrees and foggy in {city}."
'''


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with llama.server(tmp_path_factory.mktemp("llama") / "server.log") as url:
        yield url


@pytest.fixture(params=[OpenAIClient, AnthropicClient], ids=lambda each: each.provider)
async def client(request, url):
    base_url = f"{url}/v1" if request.param is OpenAIClient else url
    client = request.param("smol", base_url=base_url, api_key="", temperature=0, max_tokens=6)
    yield client
    await client.close()


@pytest.mark.parametrize("stream", ["true", "false"], ids=["streamed", "whole"])
def test_jianmu_run_completes_a_task_that_needs_a_tool(client, stream, tmp_path):
    (tmp_path / "jianmu.yaml").write_text(PROJECT)
    (tmp_path / "weather.py").write_text(TOOLS)
    env = {"PROVIDER": client.provider, "STREAM": stream, client.url_variable: client.base_url}
    env |= dict.fromkeys(client.key_variables, "")
    done = jianmu("run", tmp_path, "What is the weather in Paris?", "--json", env=env)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (tmp_path / "calls.txt").read_text() == "Paris\n"
    assert "37" in result["output"]
    assert (result["usage"]["model_calls"], result["usage"]["tool_calls"]) == (2, 1)


async def test_a_stream_adds_up_to_the_whole_reply_and_its_usage(client):
    request = ModelRequest([Message("Tell me a long story.")])
    *deltas, streamed = [item async for item in client.stream(request)]
    whole = await client.complete(request)
    assert len(deltas) > 1
    assert all(isinstance(each, ModelDelta) for each in deltas)
    assert "".join(each.text for each in deltas) == streamed.content == whole.content
    assert streamed.finish_reason == whole.finish_reason == "length"
    assert streamed.usage == whole.usage
    assert whole.usage.output_tokens == 6


async def test_a_prompt_beyond_the_context_is_reported_as_such(client):
    request = ModelRequest([Message("word " * 2 * llama.CONTEXT_TOKENS)])
    with pytest.raises(ModelError) as whole:
        await client.complete(request)
    with pytest.raises(ModelError) as streamed:
        await anext(client.stream(request))
    assert whole.value.context_overflow and streamed.value.context_overflow
