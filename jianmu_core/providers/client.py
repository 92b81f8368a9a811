"""The client that model plugins subclass: one request, from its options to its last retry."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import json
import logging
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

from jianmu_core import (
    ConfigError,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    SetupError,
    Usage,
    describe_error,
)
from jianmu_core.providers.calling import (
    forces_a_call,
    misses_the_call,
    take_written_calls,
    without_force,
)
from jianmu_core.providers.content import Json, to_json
from jianmu_core.providers.costs import Tokens, estimated, price_list, priced
from jianmu_core.providers.failures import AttemptError, NoServiceError, backoff, from_sdk
from jianmu_core.providers.options import count, flag, mapping, number, wrong_option
from jianmu_core.providers.sharing import Connection, Endpoint, shared_endpoint

logger = logging.getLogger("jianmu.models")

_Items = AsyncGenerator[ModelDelta | ModelResponse, None]
_MOST_MISSES = 2
_HTTP_LIBRARY = "httpx2"
"""What both SDKs stand on. It comes with them, and the kernel does not depend on it."""


class Exchange(Protocol):
    """One request in a provider's wire format, and the reading of its reply."""

    body: Json

    def feed(self, event: Json) -> str:
        """Take an event of a stream, and return the text that it adds to the answer."""

    def assembled(self) -> Json | None:
        """The stream's events as a whole reply, or None if they stopped short."""

    def read(self, reply: Json) -> tuple[ModelResponse, Tokens | None]:
        """Convert a whole reply. Raise `AttemptError` if it must be thrown away."""


@dataclass(slots=True)
class _Tries:
    failures: int = 0
    misses: int = 0
    rate_limits: int = 0
    waited: float = 0


@functools.cache
def _tls_context() -> Any:
    """Loading certificates takes 20 ms, which each session of a quiet service would pay."""
    return importlib.import_module(_HTTP_LIBRARY).create_ssl_context()


def _setting(option: object, *variables: str) -> str:
    """An option that is given but empty stays so, lest one service get another's key."""
    found = (os.environ.get(name) for name in variables)
    return str(next(filter(None, found), "") if option is None else option).strip()


class ProviderClient(ABC):
    """A model behind an HTTP API. Making one is cheap: it connects on its first request."""

    provider: ClassVar[str]
    """The prefix of its model names, and the name of its SDK's package."""
    default_url: ClassVar[str]
    path: ClassVar[str]
    url_variable: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    reply_field: ClassVar[str]
    """A field that every whole reply has."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        stream: bool = True,
        max_tokens: int | None = None,
        temperature: float | None = None,
        rpm: int | None = None,
        timeout: float = 600,
        max_retries: int = 3,
        max_wait: float = 3600,
        prices: Mapping[str, float] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        text_tool_calls: bool = False,
    ) -> None:
        self.model = model
        self.max_tokens = None if max_tokens is None else count("max_tokens", max_tokens, 1)
        self._text_tool_calls = flag("text_tool_calls", text_tool_calls)
        if base_url is not None and not str(base_url).strip():
            raise wrong_option("base_url", "a URL, and is empty")
        self._base_url = base_url
        self._api_key = api_key
        self._streams = flag("stream", stream)
        self._rpm = None if rpm is None else count("rpm", rpm, 1)
        self._timeout = number("timeout", timeout, 0.001)
        self._max_retries = count("max_retries", max_retries, 0)
        self._max_wait = number("max_wait", max_wait, 0)
        self._prices = None if prices is None else price_list(prices)
        self._headers = tuple((k, str(v).strip()) for k, v in mapping("headers", headers).items())
        self._fields = mapping("extra_body", extra_body)
        if self._fields.keys() & {"model", "messages", "tools", "stream"}:
            raise wrong_option("extra_body", "without model, messages, tools and stream")
        if temperature is not None:
            self._fields["temperature"] = number("temperature", temperature, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @classmethod
    def check_no_settings(cls, config: Mapping[str, Any]) -> None:
        """Refuse a section under `plugins`, where a model's options would have no effect."""
        for name in config:
            raise ConfigError(
                f"Plugin model-{cls.provider} has no settings. Put {name} under `model`.",
                ("plugins", f"model-{cls.provider}", name),
            )

    @abstractmethod
    def make_sdk(self, **options: Any) -> Any:
        """Import the SDK and make its async client. Called in a thread."""

    @abstractmethod
    def exchange(self, request: ModelRequest, stream: bool, refused: set[str]) -> Exchange:
        """Put *request* in the wire format, working round the features that were *refused*."""

    def refused_feature(self, error: AttemptError, body: Json) -> str | None:
        """The feature of *body* that a 400 objects to, if `exchange` can work round it."""
        return None

    def remembers(self, feature: str) -> bool:
        """Whether a refusal of *feature* holds for every request to this model."""
        return True

    @abstractmethod
    def reasoning(self, response: ModelResponse) -> str:
        """What the model thought before it answered, if the service shows that."""

    @property
    def base_url(self) -> str:
        """The option, or else the SDK's usual variable, or else the provider's own URL."""
        return (_setting(self._base_url, self.url_variable) or self.default_url).rstrip("/")

    @property
    def extra_key(self) -> str:
        """The key of this service's fields in `extra`. Another service would refuse them."""
        return f"{self.provider}@{urlsplit(self.base_url).hostname}"

    async def complete(self, request: ModelRequest) -> ModelResponse:
        """Answer *request*."""
        (response,) = [item async for item in self._answer(request, stream=False)]
        assert isinstance(response, ModelResponse)
        return response

    @property
    def stream(self) -> Callable[[ModelRequest], _Items] | None:
        """A function that yields deltas and then the response, or None with `stream=False`."""
        return functools.partial(self._answer, stream=True) if self._streams else None

    async def close(self) -> None:
        """Let go of the connection. The client can be used again, on any loop."""
        await Connection.release(self)

    async def _answer(self, request: ModelRequest, stream: bool) -> _Items:
        key = self._checked_key()
        endpoint = shared_endpoint(self.provider, self.base_url, self.model, key)
        tries, spent = _Tries(), Usage()
        refused: set[str] = set()
        while True:
            refused |= endpoint.refused
            forced = "tool_choice" in refused and forces_a_call(request)
            asked = without_force(request, tries.misses) if forced else request
            exchange = self.exchange(asked, stream, refused)
            response, shown, delay = None, False, 0.0
            try:
                async with contextlib.aclosing(self._attempt(exchange, key, endpoint)) as items:
                    async for item in items:
                        if isinstance(item, ModelDelta):
                            shown = True
                            yield item
                        else:
                            response = item
            except AttemptError as error:
                feature = self._to_drop(error, request, exchange.body)
                if feature is None or feature in refused:
                    delay = self._delay_after(error, tries, endpoint, key)
                else:
                    (endpoint.refused if self.remembers(feature) else refused).add(feature)
            if response is not None:
                spent.add(response.usage)
                if self._text_tool_calls and request.tools and request.tool_choice != "none":
                    take_written_calls(response, self.reasoning(response))
                if forced and tries.misses < _MOST_MISSES and misses_the_call(request, response):
                    tries.misses += 1
                else:
                    yield dataclasses.replace(response, usage=spent)
                    return
            if shown:
                yield ModelDelta(reset=True)
            await asyncio.sleep(delay)

    async def _attempt(self, exchange: Exchange, key: str, endpoint: Endpoint) -> _Items:
        """Send one request when its turn comes."""
        sdk = await self._turn(key, endpoint)
        package, http = sys.modules[self.provider], sys.modules[_HTTP_LIBRARY]
        body = {"model": self.model, **exchange.body, **self._fields}
        body = {name: value for name, value in body.items() if value is not None}
        # The SDKs' typed methods walk every message and build a model for every event, which
        # costs more than all the rest. A lone surrogate, which they refuse, becomes "?".
        payload = to_json(body).encode(errors="replace")
        post = functools.partial(sdk.post, self.path, cast_to=object, content=payload)
        try:
            if not body.get("stream"):
                reply = await post()
            else:
                events = await post(stream=True, stream_cls=package.AsyncStream[object])
                async with events:
                    if "/json" in events.response.headers.get("content-type", ""):
                        reply = json.loads(await events.response.aread())
                    else:
                        async for event in events:
                            endpoint.has_answered = True
                            if text := exchange.feed(event):
                                yield ModelDelta(text)
                        reply = exchange.assembled()
            if isinstance(reply, dict) and reply.get("error"):
                raise AttemptError.of(reply)
            if not isinstance(reply, dict) or self.reply_field not in reply:
                raise NoServiceError("the answer is not a whole reply of a model")
            endpoint.has_answered = True
            response, tokens = exchange.read(reply)
        except (package.APIError, http.RequestError) as error:
            raise from_sdk(error, package, http) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise AttemptError(f"the reply is malformed ({describe_error(error)})") from None
        response.usage = priced(tokens or estimated(payload, response), self._prices)
        yield response

    async def _turn(self, key: str, endpoint: Endpoint) -> Any:
        """Wait for the rate limit, in order of arrival, and give the SDK's client."""
        options = {"base_url": self.base_url, "api_key": key or "none", "max_retries": 0}

        def make() -> Any:
            package = importlib.import_module(self.provider)
            return self.make_sdk(
                **options,
                timeout=package.Timeout(self._timeout, connect=min(self._timeout, 10)),
                default_headers=dict(self._headers),
                http_client=package.DefaultAsyncHttpxClient(verify=_tls_context()),
            )

        settings = (self.provider, *options.values(), self._timeout, self._headers)
        connection = await Connection.shared(self, settings, make)
        try:
            sdk = await asyncio.shield(connection.sdk)
        except Exception as error:  # Such as a proxy or certificate variable that is wrong.
            raise SetupError(self._describe(describe_error(error), key)) from None
        async with connection.queues.setdefault((self.model, self._rpm), asyncio.Lock()):
            while delay := endpoint.limit.take(self._rpm):
                await asyncio.sleep(delay)
        return sdk

    def _checked_key(self) -> str:
        """The key, or "" for another server, which may need none. Checks the URL too."""
        try:
            url = urlsplit(self.base_url)
            is_url = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_url = False
        if not (is_url and self.base_url.isprintable()):
            raise SetupError(
                f"The URL of model {self.provider}:{self.model} must look like "
                f"{self.default_url}. Check base_url or {self.url_variable}."
            )
        key = _setting(self._api_key, *self.key_variables)
        if not key and self.base_url == self.default_url:
            raise SetupError(
                f"Model {self.provider}:{self.model} needs a key. Set {self.key_variables[0]}, "
                f"or set {self.url_variable} to use another server."
            )
        for text in (key, *(f"{name}{value}" for name, value in self._headers)):
            if not (text.isascii() and text.isprintable()):
                raise SetupError(
                    f"The key or a header of model {self.provider}:{self.model} has a character "
                    "that HTTP does not allow. Copy it again."
                )
        return key

    def _to_drop(self, error: AttemptError, request: ModelRequest, body: Json) -> str | None:
        if error.status not in (400, 404, 422):
            return None
        if forces_a_call(request) and re.search("tool.?choice", error.text, re.IGNORECASE):
            return "tool_choice"
        return self.refused_feature(error, body)

    def _delay_after(
        self, error: AttemptError, tries: _Tries, endpoint: Endpoint, key: str
    ) -> float:
        """The seconds to wait before another try. Raises if there is to be none."""
        text = self._describe(error.text, key)
        if error.is_out_of_funds:
            raise SetupError(f"{text} Add credit or raise the account's limit.") from None
        if error.is_too_long:
            overflow = ModelError(text)
            overflow.context_overflow = True  # type: ignore[attr-defined]
            raise overflow from None
        if error.status == 429:
            delay = error.retry_after or backoff(tries.rate_limits, 60)
            tries.rate_limits += 1
            tries.waited += delay
            if tries.waited > self._max_wait:
                raise SetupError(
                    f"{text} The rate limit lasts longer than max_wait ({self._max_wait:g} s)."
                ) from None
            logger.warning("%s Waiting %.1f s for the rate limit.", text, delay)
            endpoint.limit.pause(delay)
            return 0
        is_absent = isinstance(error, NoServiceError) and not endpoint.has_answered
        if is_absent or not error.may_pass:
            raise SetupError(f"{text} {self._advice(error, key)}".strip()) from None
        delay = error.retry_after or backoff(tries.failures, 8)
        tries.failures += 1
        if tries.failures > self._max_retries or delay > self._max_wait:
            raise ModelError(text) from None
        logger.warning("%s Trying again in %.1f s.", text, delay)
        return delay

    def _describe(self, cause: str, key: str) -> str:
        """One line with no secret in it, although servers quote keys and URLs hold passwords."""
        url = urlsplit(self.base_url)
        for secret in (key, url.password, *(value for _, value in self._headers)):
            if secret and len(secret) >= 8:
                cause = cause.replace(secret, "***")
        cause = " ".join("".join(c if c.isprintable() else " " for c in cause[:600]).split())
        place = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        return f"Model {self.provider}:{self.model} at {place}: {cause.rstrip('.:')}."

    def _advice(self, error: AttemptError, key: str) -> str:
        url = f"base_url or {self.url_variable}"
        if error.status in (401, 403):
            return f"{'Check' if key else 'Set'} api_key or {self.key_variables[0]}."
        if error.status == 0:
            return f"Check {url}, and that the server is running."
        if error.status in (404, 405, 501):
            return f"Check the model's name, and {url}, which looks like {self.default_url}."
        return ""
