"""Every stock event sink, through its whole suite."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from jianmu_otel import OpenTelemetry
from jianmu_testing import EventSinkContract


class TestAuditLog(EventSinkContract):
    @pytest.fixture
    def team_options(self, tmp_path):
        return {"plugin_config": {"audit-log": {"path": tmp_path / "audit.jsonl"}}}

    @pytest.fixture
    def output(self, tmp_path):
        return (tmp_path / "audit.jsonl").read_text


class TestOpenTelemetry(EventSinkContract):
    @pytest.fixture
    def exporter(self):
        return InMemorySpanExporter()

    @pytest.fixture
    def team_options(self, exporter):
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        return {"plugins": [OpenTelemetry(tracer_provider=provider, capture_content=True)]}

    @pytest.fixture
    def output(self, exporter):
        return lambda: str([dict(span.attributes) for span in exporter.get_finished_spans()])
