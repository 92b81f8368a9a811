"""The instruments. Their attributes are names, never ids, so their series stay few."""

from __future__ import annotations

from opentelemetry.metrics import MeterProvider

from jianmu_core import __version__
from jianmu_otel import conventions as names

_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]


class Metrics:
    """One provider's instruments."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, __version__)
        self.tokens = meter.create_histogram(
            names.TOKEN_USAGE,
            "{token}",
            "Tokens of one model call.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self.duration = meter.create_histogram(
            names.OPERATION_DURATION,
            "s",
            "Time of a job, a run, a model call or a tool call.",
            explicit_bucket_boundaries_advisory=_SECOND_BUCKETS,
        )
        self.sent = meter.create_counter(names.SENT_MESSAGES, "{message}", "Messages sent.")
        self.consumed = meter.create_counter(
            names.CONSUMED_MESSAGES, "{message}", "Messages that agents took."
        )
        self.dead_letters = meter.create_counter(
            names.DEAD_LETTERS, "{message}", "Messages that could not be handled."
        )
        self.mailbox_depth = meter.create_up_down_counter(
            names.MAILBOX_DEPTH, "{message}", "Messages that wait in mailboxes."
        )
