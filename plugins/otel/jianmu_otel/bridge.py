"""The parts that trace one runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from jianmu_core import AgentRuntime, EventSink, Middleware
from jianmu_core.config import check_section
from jianmu_otel.backend import backend_for
from jianmu_otel.calls import CallInputs, CallSpans
from jianmu_otel.settings import Settings
from jianmu_otel.sink import TraceSink
from jianmu_otel.tracker import Tracker


def bridge(
    runtime: AgentRuntime, config: Mapping[str, Any], tracer_provider: Any, meter_provider: Any
) -> tuple[list[EventSink], list[Middleware]]:
    """A runtime's sink and middleware, which share what they know of its open spans."""
    settings = check_section(Settings, config, "plugins", "otel")
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return [], []
    backend = backend_for(settings, tracer_provider, meter_provider)
    tracker, capture = Tracker(runtime, backend), settings.capture_content
    middleware = [CallSpans(runtime, tracker, backend, capture), CallInputs(backend, capture)]
    return [TraceSink(tracker, backend, capture)], middleware
