"""Callers who wait: their operations, commands, jobs and asks."""
