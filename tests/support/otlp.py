"""Loopback OTLP receivers that decode what they are sent, and ways to look at span trees."""

import contextlib
import gzip
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    start: int
    end: int = 0
    kind: str = "INTERNAL"
    failed: bool = False
    attributes: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    links: list = field(default_factory=list)
    service: str = ""


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(each) for each in value.array_value.values]
    return getattr(value, kind)


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def spans_in(request):
    """The spans of an `ExportTraceServiceRequest`."""
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            SpanMessage.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
            span.status.code == Status.STATUS_CODE_ERROR,
            _attributes(span.attributes),
            [(event.name, _attributes(event.attributes)) for event in span.events],
            [link.span_id.hex() for link in span.links],
            _attributes(resource.resource.attributes)["service.name"],
        )
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def outline(spans):
    """The span trees as indented names. It fails on an orphan or a repeated id."""
    ids = Counter((span.trace_id, span.id) for span in spans)
    assert not [span.name for span in spans if ids[span.trace_id, span.id] > 1], "repeated ids"
    orphans = [s.name for s in spans if s.parent_id and (s.trace_id, s.parent_id) not in ids]
    assert not orphans, f"orphans: {orphans}"
    children = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        children[span.parent_id].append(span)

    def lines(parent_id, depth):
        for span in children[parent_id]:
            yield "  " * depth + span.name + (" !" if span.failed else "")
            yield from lines(span.id, depth + 1)

    drawn = list(lines("", 0))
    assert len(drawn) == len(spans), "some spans are their own ancestors"
    return "\n" + "\n".join(drawn) + "\n"


def only(spans, name):
    """The one span of that name."""
    (span,) = [span for span in spans if span.name == name]
    return span


class Collector:
    """What a receiver was sent."""

    def __init__(self):
        self.url = ""
        self.spans = []
        self.metric_names = set()
        self.headers = []

    def take_traces(self, body):
        self.spans += spans_in(trace_service.ExportTraceServiceRequest.FromString(body))

    def take_metrics(self, body):
        request = metrics_service.ExportMetricsServiceRequest.FromString(body)
        for resource in request.resource_metrics:
            for scope in resource.scope_metrics:
                self.metric_names |= {metric.name for metric in scope.metrics}


@contextlib.contextmanager
def http_collector(collector=None):
    collector = collector or Collector()
    routes = {"/v1/traces": collector.take_traces, "/v1/metrics": collector.take_metrics}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.headers["content-encoding"] == "gzip":
                body = gzip.decompress(body)
            collector.headers.append({name.lower(): text for name, text in self.headers.items()})
            if self.path in routes:
                routes[self.path](body)
            self.send_response(200 if self.path in routes else 404)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()


@contextlib.contextmanager
def grpc_collector():
    import grpc

    collector = Collector()

    def service(module, name, take):
        def export(body, context):
            collector.headers.append(dict(context.invocation_metadata()))
            take(body)
            return b""

        full_name = module.DESCRIPTOR.services_by_name[name].full_name
        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        return grpc.method_handlers_generic_handler(full_name, methods)

    services = [
        service(trace_service, "TraceService", collector.take_traces),
        service(metrics_service, "MetricsService", collector.take_metrics),
    ]
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, services)
        collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield collector
        finally:
            server.stop(None).wait()
