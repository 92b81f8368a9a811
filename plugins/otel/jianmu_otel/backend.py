"""Where telemetry goes: the application's providers, or the plugin's own exporters."""

from __future__ import annotations

import copy
import functools
import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision

from jianmu_core import ConfigError, __version__
from jianmu_otel import export
from jianmu_otel.conventions import SCOPE
from jianmu_otel.ids import ChosenIds
from jianmu_otel.metrics import Metrics
from jianmu_otel.settings import Settings

if TYPE_CHECKING:
    from jianmu_otel.spans import RequestTrace

_NO_METERS = metrics.NoOpMeterProvider()


class Backend:
    """What all the runtimes that use one pair of providers share."""

    def __init__(self, tracers: trace.TracerProvider, meters: metrics.MeterProvider) -> None:
        self.tracer = tracers.get_tracer(SCOPE, __version__)
        self.metrics = Metrics(meters)
        self.requests: WeakValueDictionary[str, RequestTrace] = WeakValueDictionary()
        self._threads = threading.local()

    def start_with_ids(self, trace_id: int, span_id: int, name: str, **options: Any) -> trace.Span:
        """`start_span`, with chosen ids. The API has no argument for them."""
        tracer: Any = getattr(self._threads, "tracer", None)
        if tracer is None:
            # A copy keeps the provider's sampler and processors, and leaves its other spans alone.
            self._threads.tracer = copy.copy(self.tracer)
            tracer = self._threads.tracer
            tracer.id_generator = ChosenIds()
        tracer.id_generator.trace_id, tracer.id_generator.span_id = trace_id, span_id
        span: trace.Span = tracer.start_span(name, **options)
        return span

    def samples(self, trace_id: int, name: str, context: Any) -> bool:
        """Whether a span of this name, in this context, is exported."""
        if not isinstance(self.tracer, Tracer):
            return False
        result = self.tracer.sampler.should_sample(context, trace_id, name)
        return result.decision is Decision.RECORD_AND_SAMPLE


_shared_backend = functools.lru_cache(maxsize=32)(Backend)


def backend_for(settings: Settings, tracers: Any, meters: Any) -> Backend:
    """Prefer providers that were passed, then the settings, then the global providers."""
    if tracers is not None:
        if not isinstance(tracers, TracerProvider):
            raise ConfigError(
                f"tracer_provider must be the SDK's TracerProvider, not {type(tracers).__name__}."
            )
        if settings.describes_an_exporter:
            raise ConfigError(
                "A tracer_provider does its own exporting, so leave out the otel settings "
                "endpoint, protocol, headers and service_name."
            )
    elif isinstance(trace.get_tracer_provider(), TracerProvider) and (
        not settings.describes_an_exporter
    ):
        tracers = trace.get_tracer_provider()
    else:
        tracers, own_meters = export.shared_providers(settings)
        meters = meters or own_meters
    meters = (meters or metrics.get_meter_provider()) if settings.metrics else _NO_METERS
    return _shared_backend(tracers, meters)
