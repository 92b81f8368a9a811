"""Recorded calls that reach beyond their node: effects, tools, models, asks, waits and maps."""
