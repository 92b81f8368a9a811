"""A real Jaeger on loopback.

conda-forge's newest Jaeger is 1.31, which predates OTLP. So a bridge takes OTLP over HTTP and
passes the spans to Jaeger's Zipkin port. It drops links, span events and metrics.

    python -m tests.support.jaeger docs/images/jaeger-trace.png    # redraws the manual's picture
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.support import ROOT, jianmu, program, traced_job
from tests.support.otlp import Collector, Span, http_collector
from tests.support.postgres import free_port

PROGRAM = "jaeger-all-in-one"
_ADDRESSES = (
    "collector.zipkin.host-port",
    "query.http-server.host-port",
    "query.grpc-server.host-port",
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def _executable():
    if found := shutil.which(PROGRAM):
        return found
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "jianmu-tests" / "jaeger"
    if not (prefix / "bin" / PROGRAM).exists():
        create = [program("micromamba"), "create", "-q", "-y", "-p", prefix]
        subprocess.run([*create, "-c", "conda-forge", PROGRAM], check=True)
    return prefix / "bin" / PROGRAM


def _eventually(fetch):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(OSError):
            if value := fetch():
                return value
        assert time.monotonic() < deadline, "Jaeger never gave the answer"
        time.sleep(0.1)


def _as_zipkin(span):
    tags = {name: str(value) for name, value in span.attributes.items()}
    return {
        "traceId": span.trace_id,
        "id": span.id,
        "parentId": span.parent_id or None,
        "name": span.name,
        "kind": None if span.kind == "INTERNAL" else span.kind,
        "timestamp": span.start // 1000,
        "duration": max((span.end - span.start) // 1000, 1),
        "localEndpoint": {"serviceName": span.service},
        "tags": tags | ({"error": "true"} if span.failed else {}),
    }


def _from_jaeger(span):
    parents = [each["spanID"] for each in span["references"] if each["refType"] == "CHILD_OF"]
    return Span(
        span["operationName"],
        span["traceID"],
        span["spanID"],
        parents[0] if parents else "",
        span["startTime"] * 1000,
        attributes={tag["key"]: tag["value"] for tag in span["tags"]},
    )


class Jaeger(Collector):
    """`url` takes OTLP, and `query_url` is Jaeger's own API and web page."""

    def __init__(self, zipkin_url, query_url):
        super().__init__()
        self._zipkin_url, self.query_url = zipkin_url, query_url

    def take_traces(self, body):
        known = len(self.spans)
        super().take_traces(body)
        data = json.dumps([_as_zipkin(span) for span in self.spans[known:]]).encode()
        headers = {"content-type": "application/json"}
        _open(urllib.request.Request(f"{self._zipkin_url}/api/v2/spans", data, headers)).close()

    def query(self, path):
        with _open(f"{self.query_url}/api/{path}") as response:
            return json.load(response)

    def traces(self, service):
        """The traces that Jaeger finds for a service, once it has stored all that was sent."""

        def complete():
            found = self.query(f"traces?service={service}")["data"]
            traces = [[_from_jaeger(span) for span in trace["spans"]] for trace in found]
            return sum(map(len, traces)) >= len(self.spans) and traces

        return _eventually(complete)


@contextlib.contextmanager
def running():
    addresses = {flag: f"127.0.0.1:{free_port()}" for flag in _ADDRESSES}
    flags = [f"--{flag}={address}" for flag, address in addresses.items()]
    # The variable stops Jaeger from reporting on itself to a fixed port.
    env = {**os.environ, "JAEGER_DISABLED": "true"}
    jaeger = Jaeger(*(f"http://{addresses[flag]}" for flag in _ADDRESSES[:2]))
    with subprocess.Popen([_executable(), "--log-level=error", *flags], env=env) as server:
        try:
            _eventually(lambda: jaeger.query("services"))
            with http_collector(jaeger):
                yield jaeger
        finally:
            server.kill()


def trace_the_job(jaeger, folder):
    """Run the three-agent job from the command line, and return the traces that Jaeger has."""
    section = f"plugins: {{otel: {{endpoint: '{jaeger.url}', service_name: research}}}}"
    (folder / "jianmu.yaml").write_text(traced_job.PROJECT + section)
    done = jianmu("run", folder, "bamboo", env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return jaeger.traces("research")


def screenshot(path):
    from playwright.sync_api import sync_playwright

    with running() as jaeger, tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        (spans,) = trace_the_job(jaeger, Path(folder))
        browser = driver.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 756})
        page.route(lambda url: not url.startswith(jaeger.query_url), lambda route: route.abort())
        page.goto(f"{jaeger.query_url}/trace/{spans[0].trace_id}")
        page.get_by_text("execute_tool check_link").first.wait_for()
        # These icons need a font from the internet.
        page.add_style_tag(content=".anticon { visibility: hidden }")
        page.screenshot(path=path)


if __name__ == "__main__":
    screenshot(sys.argv[1])
