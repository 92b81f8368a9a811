"""OTLP exporters. Runtimes with the same settings share them, and none ever waits for them."""

from __future__ import annotations

import atexit
import importlib
import logging
import os
import queue
import threading
import time
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from jianmu_core import unknown_name
from jianmu_otel.conventions import SCOPE
from jianmu_otel.settings import Settings

EXIT_TIMEOUT = 2.0

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}
_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}

_providers: dict[tuple[Any, ...], tuple[TracerProvider, MeterProvider]] = {}
_flushers: list[_Flusher] = []
_lock = threading.Lock()

logger = logging.getLogger("jianmu.otel")


def shared_providers(settings: Settings) -> tuple[TracerProvider, MeterProvider]:
    """The process's providers for these settings. They never become the global ones."""
    variables = sorted((name, os.environ[name]) for name in os.environ if name.startswith("OTEL_"))
    key = (settings.model_dump_json(), *variables)
    with _lock:
        if key not in _providers:
            tracers, meters = _providers[key] = _new_providers(settings)
            _flushers.extend([_Flusher(tracers), _Flusher(meters)])
        return _providers[key]


def _new_providers(settings: Settings) -> tuple[TracerProvider, MeterProvider]:
    span_exporter = _exporter("traces", settings)
    metric_exporter = _exporter("metrics", settings) if settings.metrics else None
    from_environment = OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    resource = Resource.create({SERVICE_NAME: settings.service_name or from_environment or SCOPE})
    # The SDK's own exit handlers would wait up to 30 s each for a dead collector.
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    if span_exporter is not None:
        tracers.add_span_processor(_batched(span_exporter, settings))
    readers = [] if metric_exporter is None else [PeriodicExportingMetricReader(metric_exporter)]
    return tracers, MeterProvider(readers, resource, shutdown_on_exit=False)


def _batched(exporter: Any, settings: Settings) -> BatchSpanProcessor:
    def unless_set(variable: str, value: int) -> Any:
        return None if os.environ.get(variable) else value

    # A team makes spans in bursts, and a kill loses those that are queued. Spans with content
    # are large, and a gRPC server takes 4 MB by default.
    batch_size = unless_set("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 64)
    return BatchSpanProcessor(
        exporter,
        max_queue_size=unless_set("OTEL_BSP_MAX_QUEUE_SIZE", 16_384),
        schedule_delay_millis=unless_set("OTEL_BSP_SCHEDULE_DELAY", 500),
        max_export_batch_size=batch_size if settings.capture_content else None,
    )


def _exporter(signal: str, settings: Settings) -> Any:
    """The exporter of `"traces"` or `"metrics"`. It reads the remaining variables itself."""
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    kind = os.environ.get(variable, "").strip().lower() or "otlp"
    if kind == "none":
        return None
    if kind != "otlp":
        hint = "For another exporter, pass providers of your own."
        raise unknown_name(variable, kind, ("otlp", "none"), hint)
    protocol = (
        settings.protocol
        or os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "http/protobuf"
    )
    if protocol not in _PACKAGES:
        raise unknown_name("OTLP protocol", protocol, _PACKAGES)
    endpoint = settings.endpoint
    if endpoint and protocol != "grpc":
        endpoint += f"/v1/{signal}"
    module_name, class_name = _CLASSES[signal]
    package = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}"
    exporter_class = getattr(importlib.import_module(f"{package}.{module_name}"), class_name)
    return exporter_class(endpoint=endpoint, headers=settings.headers or None)


class _Flusher:
    """Flushes one provider from a thread that can be left behind, as the SDK keeps no deadline.

    The thread is started beforehand, because Python 3.12 starts none while it exits.
    """

    def __init__(self, provider: TracerProvider | MeterProvider) -> None:
        self._provider = provider
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._asked: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="jianmu-otel-flush", daemon=True).start()

    def _serve(self) -> None:
        while True:
            done = self._asked.get()
            try:
                self._provider.force_flush()
            except Exception:
                logger.exception("Flushing telemetry failed.")
            done.set()

    def ask(self) -> threading.Event:
        """Start a flush. The event is set when it ends."""
        done = threading.Event()
        self._asked.put(done)
        return done


def flush(timeout: float) -> bool:
    """Send what the plugin's own exporters hold. Return False if *timeout* seconds pass first."""
    deadline = time.monotonic() + timeout
    flushes = [flusher.ask() for flusher in list(_flushers)]
    return all(done.wait(max(deadline - time.monotonic(), 0)) for done in flushes)


@atexit.register
def _flush_on_exit() -> None:
    if not flush(EXIT_TIMEOUT):
        logger.warning("The OTLP collector did not answer, so some telemetry was not sent.")
