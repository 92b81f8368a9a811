"""The entry point. Every runtime imports it, so it imports the rest only when configured."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jianmu_core import AgentRuntime, EventSink, Middleware, hookimpl


@hookimpl
def jianmu_event_sinks(runtime: AgentRuntime, config: Mapping[str, Any]) -> list[EventSink]:
    if not config:
        return []
    from jianmu_audit_log.settings import read_settings
    from jianmu_audit_log.sink import JsonLinesSink

    settings = read_settings(config)
    if settings.path is None:
        return []
    folder = Path(runtime.options.project_dir or ".").absolute()
    return [JsonLinesSink(folder / settings.path.expanduser(), settings.skip)]


@hookimpl
def jianmu_middleware(config: Mapping[str, Any]) -> list[Middleware]:
    if not config.get("redact"):
        return []
    from jianmu_audit_log.redaction import Redactor
    from jianmu_audit_log.settings import read_settings

    return [Redactor(read_settings(config).redact)]
