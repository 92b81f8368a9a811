"""`nox -s jaeger`. Jaeger comes from the PATH, or else from conda-forge through micromamba."""

import pytest

from tests.support import jaeger, traced_job
from tests.support.otlp import only, outline

pytestmark = [pytest.mark.jaeger, pytest.mark.timeout(600)]


def test_jaegers_query_api_shows_a_three_agent_job_as_one_nested_trace(tmp_path):
    with jaeger.running() as server:
        (spans,) = jaeger.trace_the_job(server, tmp_path)
    print(outline(spans))
    assert outline(spans) == traced_job.OUTLINE
    assert only(spans, "execute_tool search").attributes["gen_ai.agent.name"] == "scout"
