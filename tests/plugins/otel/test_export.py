"""Each export is made by a process of its own, as exporters last until their process exits."""

import os
import socket
import subprocess
import sys

import pytest
from opentelemetry.trace import NoOpTracerProvider

from jianmu_core import AgentTeam, ConfigError
from jianmu_otel import OpenTelemetry
from tests.support import ROOT, jianmu, traced_job
from tests.support.otlp import grpc_collector, http_collector, outline

COLLECTORS = {"http/protobuf": http_collector, "grpc": grpc_collector}


def run_project(folder, section, **variables):
    (folder / "jianmu.yaml").write_text(traced_job.PROJECT + section)
    done = jianmu("run", folder, "bamboo", env={"PYTHONPATH": str(ROOT), **variables})
    assert done.returncode == 0, done.stderr
    return done


def run_script(script, *arguments, **variables):
    preamble = "import sys\nfrom jianmu_core import *\nfrom tests.support.traced_job import ROLES\n"
    command = [sys.executable, "-c", preamble + script, *arguments]
    env = {**os.environ, **variables}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("protocol", COLLECTORS)
def test_a_project_exports_its_whole_trace_and_metrics_before_it_exits(tmp_path, protocol):
    with COLLECTORS[protocol]() as collector:
        section = f"""plugins:
  otel:
    endpoint: {collector.url}/
    protocol: {protocol}
    service_name: library
    headers: {{X-Key: "${{KEY}}"}}
"""
        run_project(tmp_path, section, KEY="k1\n", OTEL_BSP_SCHEDULE_DELAY="600000")
    assert outline(collector.spans) == traced_job.OUTLINE
    assert {span.service for span in collector.spans} == {"library"}
    assert {headers["x-key"] for headers in collector.headers} == {"k1"}
    assert {"gen_ai.client.token.usage", "gen_ai.client.operation.duration"} <= (
        collector.metric_names
    )


@pytest.mark.parametrize("protocol", COLLECTORS)
def test_an_empty_section_takes_everything_from_the_standard_variables(tmp_path, protocol):
    with COLLECTORS[protocol]() as collector:
        run_project(
            tmp_path,
            "plugins:\n  otel:\n",
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_EXPORTER_OTLP_HEADERS="x-key=k2",
            OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
            OTEL_SERVICE_NAME="from-env",
            OTEL_METRICS_EXPORTER="none",
        )
    assert outline(collector.spans) == traced_job.OUTLINE
    assert {span.service for span in collector.spans} == {"from-env"}
    assert {headers["x-key"] for headers in collector.headers} == {"k2"}
    assert not collector.metric_names


def test_unconfigured_it_imports_no_sdk_hooks_into_nothing_and_sends_nothing():
    script = """
team = AgentTeam(ROLES)
team.run_sync("lead", "x")
assert "jianmu_otel.plugin" in sys.modules
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
assert not team.runtime.event_bus.subscribers
"""
    with http_collector() as collector:
        run_script(script, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    assert not collector.headers


def test_otel_sdk_disabled_overrides_the_configuration(tmp_path):
    with http_collector() as collector:
        section = f"plugins: {{otel: {{endpoint: '{collector.url}'}}}}"
        run_project(tmp_path, section, OTEL_SDK_DISABLED="true")
    assert not collector.headers


def test_the_applications_global_provider_is_used_when_no_exporter_is_described():
    script = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
names = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(names))
trace.set_tracer_provider(provider)
AgentTeam(ROLES, plugin_config={"otel": {}}).run_sync("lead", "x")
"""
    with http_collector() as collector:
        printed = run_script(script, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url).stdout
    assert sorted(printed.split()) == sorted(traced_job.OUTLINE.split())
    assert not collector.headers


def test_many_sessions_share_one_exporter_and_leave_the_global_provider_alone():
    script = """
import asyncio, threading
from opentelemetry import trace

async def session(name):
    config = {"otel": {"endpoint": sys.argv[1]}}
    async with AgentTeam(ROLES, session_id=str(name), plugin_config=config) as team:
        await team.run("lead", "x")

async def main():
    await session("first")
    threads = threading.active_count()
    await asyncio.gather(*map(session, range(29)))
    assert threading.active_count() == threads

asyncio.run(main())
assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
"""
    with http_collector() as collector:
        run_script(script, collector.url)
    assert outline(collector.spans) == "\n" + traced_job.OUTLINE[1:] * 30
    assert {span.service for span in collector.spans} == {"jianmu"}


@pytest.mark.parametrize("protocol", COLLECTORS)
def test_a_collector_that_never_answers_holds_up_neither_the_team_nor_its_exit(protocol):
    script = """
import jianmu_otel
plugins = [jianmu_otel.OpenTelemetry(endpoint=sys.argv[1], protocol=sys.argv[2])]
for _ in range(2):
    print(AgentTeam(ROLES, plugins=plugins).run_sync("lead", "x").output)
    assert not jianmu_otel.flush(timeout=0.1)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        # One wait for an export would outlast the time that the script is given.
        done = run_script(script, url, protocol, OTEL_EXPORTER_OTLP_TIMEOUT="1000")
    assert done.stdout.count("checked") == 2
    assert "collector did not answer" in done.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("endpont: http://localhost:4318", "Did you mean 'endpoint'"),
        ("endpoint: localhost:4318", "base URL"),
        ("endpoint: http://localhost:4318?key=1", "base URL"),
        ("endpoint: http://localhost:port", "Port"),
        ('headers: {key: "a\\nb"}', "one line of ASCII"),
        ("protocol: udp", "grpc"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line(tmp_path, line, complaint):
    (tmp_path / "jianmu.yaml").write_text(f"plugins:\n  otel:\n    metrics: true\n    {line}\n")
    with pytest.raises(ConfigError, match=complaint) as refusal:
        AgentTeam.from_config(tmp_path)
    assert "4" in str(refusal.value).removeprefix(str(tmp_path / "jianmu.yaml"))[:10]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"), ("OTEL_TRACES_EXPORTER", "zipkin")],
)
def test_a_variable_that_cannot_be_honoured_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=value):
        AgentTeam(plugins=[OpenTelemetry(service_name="any")])


def test_a_provider_that_cannot_work_or_would_ignore_a_setting_is_refused(app):
    with pytest.raises(ConfigError, match="SDK's TracerProvider"):
        AgentTeam(plugins=[OpenTelemetry(tracer_provider=NoOpTracerProvider())])
    with pytest.raises(ConfigError, match="its own exporting"):
        AgentTeam(plugins=app.plugins(service_name="ignored"))
