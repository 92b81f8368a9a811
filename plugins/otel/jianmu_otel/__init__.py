"""OpenTelemetry traces and metrics for Jianmu."""

from jianmu_otel.plugin import OpenTelemetry

__all__ = ["OpenTelemetry", "flush"]


def flush(timeout: float = 10.0) -> bool:
    """Send the spans and metrics that the plugin's own exporters hold. It blocks.

    Return False if *timeout* seconds pass first. A normal exit does this by itself.
    """
    from jianmu_otel import export

    return export.flush(timeout)
