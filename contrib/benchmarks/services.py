"""The loopback servers that some benchmarks need. They are the ones that the tests use."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from contrib.benchmarks.harness import MODEL_SERVER, PAYLOAD, POSTGRES
from contrib.benchmarks.running import BenchmarkError
from contrib.benchmarks.script import SDK_STEPS, Script


@contextlib.contextmanager
def _postgres() -> Iterator[str]:
    import pytest

    from tests.support import postgres

    try:
        with postgres.server() as dsn:
            yield dsn
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        raise BenchmarkError(str(missing)) from None


def postgres_version() -> str:
    """The version of the server that the PostgreSQL benchmarks get."""
    import psycopg

    with _postgres() as dsn, psycopg.connect(dsn) as connection:
        return str(connection.info.parameter_status("server_version")).split()[0]


@contextlib.contextmanager
def _model_server() -> Iterator[str]:
    from tests.support.model_server import ModelServer, call

    script = Script(SDK_STEPS)

    def next_step(request: Any) -> Any:
        server.requests.clear()
        last = int(request.last) if request.results else 0
        if last < script.steps:
            return call("add", a=last, b=1)
        # The caller checks this count, so a side that trims its history cannot pass.
        return f"{script.answer} after {sum(PAYLOAD in text for _, text in request.turns)}"

    class Server(ModelServer):  # type: ignore[misc]
        def respond(self, request: Any) -> Any:
            response = super().respond(request)
            # OpenAI always sends these fields, and the peers' clients read them.
            if usage := (response.body or {}).get("usage"):
                usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
                response.body.update(created=int(time.time()), model=request.body["model"])
            return response

    with Server(next_step) as server:
        yield server.base_urls["openai"]


@contextlib.contextmanager
def serving(name: str | None) -> Iterator[dict[str, str]]:
    """Start the server of that name, if any, and give the environment that points to it."""
    if name is None:
        yield {}
        return
    with {POSTGRES: _postgres, MODEL_SERVER: _model_server}[name]() as address:
        yield {name: address}
