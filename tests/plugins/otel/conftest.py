import os

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from jianmu_otel import OpenTelemetry
from tests.support.otlp import spans_in


class Application:
    """An application's own providers, which keep what they are given."""

    def __init__(self, **options):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False, **options)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self.tracers.get_tracer("application")
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def plugins(self, **settings):
        providers = {"tracer_provider": self.tracers, "meter_provider": self._meters}
        return [OpenTelemetry(**providers, **settings)]

    @property
    def wire(self):
        return encode_spans(self._exporter.get_finished_spans())

    @property
    def spans(self):
        return spans_in(self.wire)

    def points(self, name):
        data = self._reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        return [point for metric in metrics for point in metric.data.data_points]


@pytest.fixture(autouse=True)
def no_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def new_app():
    return Application


@pytest.fixture
def app():
    return Application()
