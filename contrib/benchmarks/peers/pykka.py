"""Pykka: a thread for each actor, and `tell` without proxies, which is its quickest path."""

from queue import Queue

import pykka

from contrib.benchmarks.harness import PAYLOAD, SUBSCRIBERS, Meter, expect, main


class Counter(pykka.ThreadingActor):
    """Handles *n* messages, forwarding each to its partner if it has one, and then reports."""

    def __init__(self, n: int, reports: Queue[int]) -> None:
        super().__init__()
        self.n, self.reports = n, reports
        self.handled = 0
        self.partner: pykka.ActorRef[Counter] | None = None

    def on_receive(self, message: str) -> None:
        self.handled += 1
        if self.partner:
            self.partner.tell(message)
        if self.handled == self.n:
            self.partner = None
            self.reports.put(self.handled)


def pingpong(n: int, meter: Meter) -> int:
    reports = Queue[int]()
    a, b = Counter.start(n, reports), Counter.start(n, reports)
    a.proxy().partner, b.proxy().partner = b, a
    with meter:
        a.tell(PAYLOAD)
        hops = reports.get() + reports.get()
    pykka.ActorRegistry.stop_all()
    expect("hops", hops, 2 * n)
    return hops


def fanout(n: int, meter: Meter) -> int:
    reports = Queue[int]()
    subscribers = [Counter.start(n, reports) for _ in range(SUBSCRIBERS)]
    with meter:
        for _ in range(n):
            # Pykka has no topics. This is what its broadcast does.
            for subscriber in subscribers:
                subscriber.tell(PAYLOAD)
        deliveries = sum(reports.get() for _ in subscribers)
    pykka.ActorRegistry.stop_all()
    expect("deliveries", deliveries, n * SUBSCRIBERS)
    return deliveries


if __name__ == "__main__":
    main({"pingpong": pingpong, "fanout": fanout}.get)
