"""Traces a runtime that asks for it. Until then, no part of OpenTelemetry is imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from jianmu_core import AgentRuntime, EventSink, Middleware, hookimpl


class OpenTelemetry:
    """Turns tracing on, as in `AgentTeam(plugins=[OpenTelemetry()])`. Many teams may share it.

    *settings* are the keys of the `otel` section of `jianmu.yaml`, and override them.
    """

    name = "otel"

    def __init__(
        self, *, tracer_provider: Any = None, meter_provider: Any = None, **settings: Any
    ) -> None:
        self._providers = (tracer_provider, meter_provider)
        self._settings = settings
        self._uncollected: WeakKeyDictionary[AgentRuntime, Any] = WeakKeyDictionary()

    def _parts(self, runtime: AgentRuntime, config: Mapping[str, Any]) -> Any:
        """Whichever hook is called first makes the parts for both."""
        if runtime in self._uncollected:
            return self._uncollected.pop(runtime)
        from jianmu_otel.bridge import bridge

        parts = bridge(runtime, {**config, **self._settings}, *self._providers)
        self._uncollected[runtime] = parts
        return parts

    @hookimpl
    def jianmu_event_sinks(
        self, runtime: AgentRuntime, config: Mapping[str, Any]
    ) -> list[EventSink]:
        return list(self._parts(runtime, config)[0])

    @hookimpl
    def jianmu_middleware(
        self, runtime: AgentRuntime, config: Mapping[str, Any]
    ) -> list[Middleware]:
        return list(self._parts(runtime, config)[1])


_installed = OpenTelemetry()


def _is_configured(runtime: AgentRuntime) -> bool:
    # An empty section turns tracing on too, and `config` cannot tell it from none.
    return OpenTelemetry.name in (runtime.options.plugin_config or ())


@hookimpl
def jianmu_event_sinks(runtime: AgentRuntime, config: Mapping[str, Any]) -> list[EventSink]:
    return _installed.jianmu_event_sinks(runtime, config) if _is_configured(runtime) else []


@hookimpl
def jianmu_middleware(runtime: AgentRuntime, config: Mapping[str, Any]) -> list[Middleware]:
    return _installed.jianmu_middleware(runtime, config) if _is_configured(runtime) else []
