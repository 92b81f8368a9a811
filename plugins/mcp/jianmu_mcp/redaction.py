"""Keeping what may be a server's secrets out of errors and logs."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Iterator
from urllib.parse import unquote

import httpx2
from mcp.client.stdio import DEFAULT_INHERITED_ENV_VARS

from jianmu_mcp.settings import ServerSettings

_SHORTEST_SECRET = 6
# A password, a value in the query, or a part of the path that is long enough to be a key.
_IN_URL = re.compile(r"(?<=//)[^/:@]*:([^/]+)@|[?&][^=&]*=([^&#]+)|/([^/?#.:]{16,})(?=[/?#]|\Z)")
_OPTION = re.compile(r"(?i)[\w-]*(key|token|secret|password|auth|bearer|header)[\w-]*")
_LOGGERS_OF_URLS = ("httpx2", "mcp.client.sse", "mcp.client.streamable_http")


class Redactor:
    """Knows the secrets in one server's settings."""

    def __init__(self, settings: ServerSettings) -> None:
        # A server's stderr is read a line at a time, and a private key has many.
        lines = {line.strip() for secret in _secrets(settings) for line in secret.splitlines()}
        long_enough = (line for line in lines if len(line) >= _SHORTEST_SECRET)
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """*text* with `[hidden]` for each secret."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


@contextlib.contextmanager
def redacting_http_logs(redacted: Redactor) -> Iterator[None]:
    """The HTTP client logs each request's whole URL at level INFO, and the SDK quotes it too."""

    def redact(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (hidden := redacted(message)) != message:
            record.msg, record.args = hidden, ()
        if record.exc_info:
            stack = record.exc_text or "".join(traceback.format_exception(*record.exc_info))
            record.exc_text = redacted(stack.rstrip())
        return True

    with contextlib.ExitStack() as filters:
        for logger in map(logging.getLogger, _LOGGERS_OF_URLS):
            logger.addFilter(redact)
            filters.callback(logger.removeFilter, redact)
        yield


def _secrets(settings: ServerSettings) -> Iterator[str]:
    yield from settings.env.values()
    for name in set(settings.inherit_env or ()).difference(DEFAULT_INHERITED_ENV_VARS):
        yield os.environ.get(name, "")
    yield from (each.strip().rpartition(" ")[2] for each in settings.headers.values())
    words = " ".join([*settings.command, *settings.args]).split()
    yield from _in_options(words)
    urls = [word for word in words if "://" in word]
    if settings.url:
        urls.append(settings.url)
        with contextlib.suppress(httpx2.InvalidURL):
            urls.append(str(httpx2.URL(settings.url)))
    for url in urls:
        for groups in _IN_URL.findall(url):
            yield from (*groups, *map(unquote, groups))


def _in_options(words: list[str]) -> Iterator[str]:
    """The values in `--api-key VALUE`, `TOKEN=VALUE` and `--header 'X-Key: VALUE'`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, *value = re.split("[=:]", word.strip("'\""), maxsplit=1)
        takes_next = name.startswith("-") or value or name.lower() == "bearer"
        if takes_next and _OPTION.fullmatch(name):
            yield ("".join(value) or following).strip("'\"")
