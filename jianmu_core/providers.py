"""What model plugins share: options, connections, the rate limit, retries, errors and prices.

A plugin subclasses `ProviderClient`, and supplies its wire format and its SDK.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import email.utils
import functools
import importlib
import json
import logging
import math
import os
import random
import re
import sys
import threading
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

from jianmu_core.contracts.errors import (
    ANYWHERE,
    ConfigError,
    ModelError,
    SetupError,
    unknown_name,
)
from jianmu_core.contracts.messages import Message, ToolCall
from jianmu_core.contracts.models import (
    ModelDelta,
    ModelRequest,
    ModelResponse,
    Usage,
    is_parts,
    text_part,
)
from jianmu_core.contracts.values import json_value

logger = logging.getLogger("jianmu.models")

Json = dict[str, Any]

# ---- Content and schemas

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def parts_of(content: Any) -> list[dict[str, str]]:
    """Any content as text and image parts. An image that providers refuse becomes a note."""
    if not is_parts(content):
        return [text_part(text_of(content))]
    return [
        part
        if part["type"] == "text" or part["media_type"] in _IMAGE_TYPES
        else text_part(f"[An image of type {part['media_type']}, which cannot be shown.]")
        for part in content
    ]


def text_of(content: Any) -> str:
    """Any content as text, without its images."""
    if isinstance(content, str):
        return content
    if is_parts(content):
        return "\n".join(part["text"] for part in parts_of(content) if part["type"] == "text")
    return "" if content is None else to_json(content)


def tool_call(id: Any, name: Any, arguments: Any, *, cut_off: bool = False) -> ToolCall:
    """A call from a reply. Unusable arguments are left out, and `extra` says what was wrong."""
    call = ToolCall(str(id or new_call_id()), str(name or "unnamed"))
    try:
        if cut_off:
            raise ValueError("the reply reached its token limit before the call was complete")
        if isinstance(arguments, str):
            arguments = json.loads(arguments) if arguments.strip() else None
        if not isinstance(arguments, dict | None):
            raise ValueError("the arguments must be a JSON object")
        # What the store would refuse, such as NaN, must go back to the model too.
        call.arguments = json_value(arguments or {}, "arguments")
    except (ValueError, RecursionError) as error:
        call.extra["invalid_arguments"] = str(error)
    return call


def new_call_id() -> str:
    """An id for a call that came without a usable one."""
    return f"call_{uuid.uuid4().hex[:24]}"


def object_schema(schema: Json) -> Json:
    """A tool's schema with a plain object at its top, as providers demand.

    The result accepts all that the original does. Arguments are checked against the original.
    """
    top = {key: schema[key] for key in schema if key not in ("$ref", "enum", "not", *_UNIONS)}
    properties = dict(top.get("properties") or {})
    required = list(top.get("required") or ())
    branches = [(kind, each) for kind in _UNIONS for each in schema.get(kind, ())]
    if "$ref" in schema:
        branches.append(("allOf", {"$ref": schema["$ref"]}))
    for kind, branch in branches:
        branch = resolved(branch, schema)
        for name, rule in branch.get("properties", {}).items():
            known = properties.setdefault(name, rule)
            if known != rule and name not in schema.get("properties", ()):
                properties[name] = {"anyOf": [known, rule]}
        if kind == "allOf":
            required += [name for name in branch.get("required", ()) if name not in required]
    top.update(type="object", properties=properties)
    return {**top, "required": required} if required else top


_UNIONS = ("allOf", "anyOf", "oneOf")


def resolved(rule: Any, root: Json) -> Json:
    """*rule* with its `$ref` replaced by the part of *root* that it points to."""
    if not isinstance(rule, dict):
        return {}
    if "$ref" not in rule:
        return rule
    target: Any = root if rule["$ref"].startswith("#") else {}
    for step in rule["$ref"].split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    beside = {key: rule[key] for key in rule if key != "$ref"}
    return {**target, **beside} if isinstance(target, dict) else beside


# ---- Failures

_OUT_OF_FUNDS = re.compile(r"insufficient_quota|credit_balance|spend_limit|usage_limit|billing")
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|prompt is too long|maximum model length"
    r"|request too large|too many tokens|input token count|range of input length",
    re.IGNORECASE,
)
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}


class AttemptError(Exception):
    """One request failed. `status` is that of HTTP, or 0 if no whole answer arrived."""

    def __init__(
        self, text: str, status: int = 0, codes: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(text)
        self.text = text
        self.status = status
        self.codes = codes
        self.retry_after = retry_after

    @classmethod
    def of(
        cls, body: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> AttemptError:
        """Read a provider's error. One inside a stream has the status 200, and names its kind."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        if not isinstance(error, dict):
            error = {"message": error}
        details = error.get("details")
        detail = details.get("error_code") if isinstance(details, dict) else None
        codes = [str(each) for each in (error.get("code"), error.get("type"), detail) if each]
        if status == 200:
            named = [int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)]
            named += [_STATUS_OF_TYPE[code] for code in codes if code in _STATUS_OF_TYPE]
            status = named[0] if named else 500
        text = text_of(error.get("message", error))
        return cls(f"HTTP {status}: {text}", status, " ".join(codes), _retry_after(headers or {}))

    @property
    def is_out_of_funds(self) -> bool:
        """The account's credit or spending limit is used up, which often looks like a 429."""
        return self.status == 402 or bool(_OUT_OF_FUNDS.search(self.codes))

    @property
    def is_too_long(self) -> bool:
        """Only a shorter prompt can succeed."""
        if self.status == 429:  # OpenAI's answer to a prompt larger than a minute's allowance.
            return "Request too large" in self.text
        named = _TOO_LONG.search(f"{self.codes} {self.text}")
        return self.status == 413 or (self.status in (400, 422, 500) and named is not None)

    @property
    def may_pass(self) -> bool:
        """The same request may succeed later."""
        return self.status in (0, 408, 409, 499) or (self.status >= 500 and self.status != 501)


class _NoServiceError(AttemptError):
    """Nothing at the URL speaks the protocol: a wrong URL, unless it has answered before."""


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with contextlib.suppress(KeyError, ValueError):
            if 0 < (seconds := read()) < math.inf:
                return seconds
    return None


# ---- What the clients of one process share


class RateLimit:
    """When the next request may go. Safe to share between threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._sent: deque[float] = deque()
        self._paused_until = -math.inf

    def pause(self, seconds: float) -> None:
        """Let nothing go for *seconds*."""
        with self._lock:
            self._paused_until = max(self._paused_until, self._clock() + seconds)

    def take(self, rpm: int | None) -> float:
        """Count a request and return 0, or return the seconds to wait before asking again."""
        with self._lock:
            now = self._clock()
            while self._sent and self._sent[0] + 60 <= now:
                self._sent.popleft()
            opens = self._paused_until
            if rpm is not None and len(self._sent) >= rpm:
                opens = max(opens, self._sent[-rpm] + 60)
            if opens > now:
                return opens - now
            self._sent.append(now)
            return 0


@dataclass
class _Endpoint:
    """What is known of one model at one URL under one key."""

    limit: RateLimit = field(default_factory=RateLimit)
    has_answered: bool = False
    refused: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def _endpoint(provider: str, url: str, model: str, key: str) -> _Endpoint:
    return _Endpoint()


class _Connection:
    """An SDK client, which costs milliseconds to make, for all its users on one event loop."""

    _open: ClassVar[dict[tuple[Any, ...], _Connection]] = {}

    def __init__(self, key: tuple[Any, ...], make: Callable[[], Any]) -> None:
        self.users: weakref.WeakSet[ProviderClient] = weakref.WeakSet()
        self.queues: dict[tuple[str, int | None], asyncio.Lock] = {}
        # Importing an SDK takes up to a second, for which the other agents must not stop.
        self.sdk = asyncio.ensure_future(asyncio.to_thread(make))
        self._lifetime = self._live(key)

    @classmethod
    async def shared(
        cls, user: ProviderClient, settings: Any, make: Callable[[], Any]
    ) -> _Connection:
        key = (asyncio.get_running_loop(), settings)
        if key not in cls._open:
            cls._open[key] = cls(key, make)
            await anext(cls._open[key]._lifetime)
        cls._open[key].users.add(user)
        return cls._open[key]

    @classmethod
    async def release(cls, user: ProviderClient) -> None:
        for (loop, _), connection in cls._open.copy().items():
            if loop is asyncio.get_running_loop() and user in connection.users:
                connection.users.discard(user)
                if not connection.users:
                    await connection._lifetime.aclose()

    async def _live(self, key: tuple[Any, ...]) -> AsyncGenerator[None]:
        """A loop closes its generators as it ends, so a client nobody closed leaks no socket."""
        try:
            yield
        finally:
            del self._open[key]
            await asyncio.wait([self.sdk])
            if not self.sdk.cancelled() and self.sdk.exception() is None:
                await self.sdk.result().close()


# ---- Options

_PRICES = ("input", "output", "cached_input", "cache_write")


def _wrong(name: str, expected: str) -> ConfigError:
    # The text leaves the value out, since it may be a secret from the environment.
    return ConfigError(f"The model option {name} must be {expected}.", (ANYWHERE, name))


def _number(name: str, value: Any, least: float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and least <= float(value) < math.inf:
            return float(value)
    raise _wrong(name, f"a number of at least {least}")


def _count(name: str, value: Any, least: int) -> int:
    if not (number := _number(name, value, least)).is_integer():
        raise _wrong(name, "a whole number")
    return int(number)


def _mapping(name: str, value: Any) -> Json:
    if not isinstance(value, Mapping | None):
        raise _wrong(name, "a mapping")
    return dict(value or {})


def _flag(name: str, value: Any) -> bool:
    """A true or false option. A value from the environment is text."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise _wrong(name, "true or false")
    return str(value).lower() in ("true", "1")


def _prices(given: Any) -> dict[str, float]:
    prices = _mapping("prices", given)
    for name in prices.keys() - _PRICES:
        raise ConfigError(str(unknown_name("price", name, _PRICES)), (ANYWHERE, name))
    if not {"input", "output"} <= prices.keys():
        raise _wrong("prices", "an input and an output price, each for a million tokens")
    return {name: _number(name, prices.get(name, prices["input"]), 0) for name in _PRICES}


# ---- The client


@dataclass(slots=True)
class Tokens:
    """What a reply says it used. `input` includes the cached tokens, read or written."""

    input: int
    output: int
    cached_input: int = 0
    cache_write: int = 0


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
    rate_limits: int = 0
    waited: float = 0


_MOST_REMINDERS = 2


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
        self.max_tokens = None if max_tokens is None else _count("max_tokens", max_tokens, 1)
        self._text_tool_calls = _flag("text_tool_calls", text_tool_calls)
        self._base_url = base_url
        self._api_key = api_key
        self._streams = _flag("stream", stream)
        self._rpm = None if rpm is None else _count("rpm", rpm, 1)
        self._timeout = _number("timeout", timeout, 0.001)
        self._max_retries = _count("max_retries", max_retries, 0)
        self._max_wait = _number("max_wait", max_wait, 0)
        self._prices = None if prices is None else _prices(prices)
        self._headers = tuple((k, str(v).strip()) for k, v in _mapping("headers", headers).items())
        self._fields = _mapping("extra_body", extra_body)
        if self._fields.keys() & {"model", "messages", "tools", "stream"}:
            raise _wrong("extra_body", "without model, messages, tools and stream")
        if temperature is not None:
            self._fields["temperature"] = _number("temperature", temperature, 0)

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
        """Put *request* in the wire format, without the features that were *refused*."""

    def refused_feature(self, error: AttemptError, body: Json) -> str | None:
        """The feature of *body* that a 400 objects to, if the request can do without it."""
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
        url = self._base_url or os.environ.get(self.url_variable) or self.default_url
        return str(url).strip().rstrip("/")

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
        await _Connection.release(self)

    async def _answer(self, request: ModelRequest, stream: bool) -> _Items:
        key = self._checked_key()
        endpoint = _endpoint(self.provider, self.base_url, self.model, key)
        tries, spent, reminders = _Tries(), Usage(), 0
        refused = set(endpoint.refused)
        reminder = None
        while True:
            refused |= endpoint.refused
            forced = "tool_choice" in refused and request.tool_choice not in (None, "none")
            asked = _without_force(request) if forced else request
            exchange = self.exchange(_told(asked, reminder), stream, refused)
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
                reminder = self._review(request, response, forced)
                if reminder is None or reminders == _MOST_REMINDERS:
                    yield dataclasses.replace(response, usage=spent)
                    return
                reminders += 1
            if shown:
                yield ModelDelta(reset=True)
            await asyncio.sleep(delay)

    def _review(self, request: ModelRequest, response: ModelResponse, forced: bool) -> str | None:
        """What to tell a model whose reply is of no use, before it is asked again."""
        if response.finish_reason in ("length", "refusal"):
            return None  # Asking again would end the same way.
        if request.tools and request.tool_choice != "none" and not response.tool_calls:
            answer = response.content.strip()
            before, tag, rest = (answer or self.reasoning(response)).partition("<tool_call>")
            if tag and self._text_tool_calls and (calls := _written_calls(rest)):
                response.content = before.strip() if answer else ""
                response.tool_calls, response.finish_reason = calls, "tool_calls"
            elif tag and not answer:
                return "A tool call inside your reasoning does not run. Make the call after it."
        wanted = (request.tool_choice in ("required", call.name) for call in response.tool_calls)
        return "A reply without that call cannot be used." if forced and not any(wanted) else None

    async def _attempt(self, exchange: Exchange, key: str, endpoint: _Endpoint) -> _Items:
        """Send one request when its turn comes."""
        sdk = await self._turn(key, endpoint)
        package = sys.modules[self.provider]
        body = {"model": self.model, **exchange.body, **self._fields}
        body = {name: value for name, value in body.items() if value is not None}
        # The SDKs' typed methods walk every message and build a model for every event, which
        # costs several times the rest. A lone surrogate, which they refuse, becomes "?".
        payload = to_json(body).encode(errors="replace")
        post = functools.partial(sdk.post, self.path, cast_to=object, content=payload)
        try:
            if not body.get("stream"):
                reply = await post()
            else:
                async with await post(
                    stream=True, stream_cls=package.AsyncStream[object]
                ) as events:
                    if re.search("/json|/html", events.response.headers.get("content-type", "")):
                        reply = json.loads(await events.response.aread())
                    else:
                        async for event in events:
                            endpoint.has_answered = True
                            if text := exchange.feed(event):
                                yield ModelDelta(text)
                        if (reply := exchange.assembled()) is None:
                            raise AttemptError("the stream ended before the reply was complete")
            if isinstance(reply, dict) and reply.get("error"):
                raise AttemptError.of(reply)
            if not isinstance(reply, dict) or self.reply_field not in reply:
                raise _NoServiceError("the answer is not a model's reply")
            endpoint.has_answered = True
            response, tokens = exchange.read(reply)
        except package.APIError as error:
            raise _from_sdk(error, package) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _NoServiceError(f"the answer is not a model's reply ({error!r})") from None
        response.usage = self._priced(tokens or _estimated(payload, response))
        yield response

    async def _turn(self, key: str, endpoint: _Endpoint) -> Any:
        """Wait for the rate limit, in order of arrival, and give the SDK's client."""
        options = {"base_url": self.base_url, "api_key": key or "none", "max_retries": 0}

        def make() -> Any:
            timeout = importlib.import_module(self.provider).Timeout
            limits = timeout(self._timeout, connect=min(self._timeout, 10))
            return self.make_sdk(**options, timeout=limits, default_headers=dict(self._headers))

        settings = (self.provider, *options.values(), self._timeout, self._headers)
        connection = await _Connection.shared(self, settings, make)
        sdk = await asyncio.shield(connection.sdk)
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
        found = (os.environ.get(name) for name in self.key_variables)
        key = str(self._api_key or next(filter(None, found), "")).strip()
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
        if request.tool_choice and re.search("tool.?choice", error.text, re.IGNORECASE):
            return "tool_choice"
        return self.refused_feature(error, body)

    def _delay_after(
        self, error: AttemptError, tries: _Tries, endpoint: _Endpoint, key: str
    ) -> float:
        """The seconds to wait before another try. Raises if there is to be none."""
        text = self._describe(error, key)
        if error.is_out_of_funds:
            raise SetupError(f"{text} Add credit or raise the account's limit.") from None
        if error.is_too_long:
            overflow = ModelError(text)
            overflow.context_overflow = True  # type: ignore[attr-defined]
            raise overflow from None
        if error.status == 429:
            delay = error.retry_after or _backoff(tries.rate_limits, 60)
            tries.rate_limits += 1
            tries.waited += delay
            if tries.waited > self._max_wait:
                raise SetupError(
                    f"{text} The rate limit lasts longer than max_wait ({self._max_wait:g} s)."
                ) from None
            logger.warning("%s Waiting %.1f s for the rate limit.", text, delay)
            endpoint.limit.pause(delay)
            return 0
        is_absent = isinstance(error, _NoServiceError) and not endpoint.has_answered
        if is_absent or not error.may_pass:
            raise SetupError(f"{text} {self._advice(error, key)}".strip()) from None
        delay = error.retry_after or _backoff(tries.failures, 8)
        tries.failures += 1
        if tries.failures > self._max_retries or delay > self._max_wait:
            raise ModelError(text) from None
        logger.warning("%s Trying again in %.1f s.", text, delay)
        return delay

    def _describe(self, error: AttemptError, key: str) -> str:
        """One line with no secret in it, although servers quote keys and URLs hold passwords."""
        url = urlsplit(self.base_url)
        cause = error.text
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

    def _priced(self, tokens: Tokens) -> Usage:
        if self._prices is None:
            return Usage(tokens.input, tokens.output)
        counts = dataclasses.asdict(tokens)
        counts["input"] -= tokens.cached_input + tokens.cache_write
        cost = sum(counts[name] * price for name, price in self._prices.items()) / 1e6
        return Usage(tokens.input, tokens.output, cost)


_Items = AsyncGenerator[ModelDelta | ModelResponse, None]


def _from_sdk(error: Any, package: Any) -> AttemptError:
    if isinstance(error, package.APIStatusError):
        return AttemptError.of(error.body, error.status_code, error.response.headers)
    if not isinstance(error, package.APIConnectionError):
        return AttemptError.of(error.body)
    cause = error.__cause__
    if type(cause).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError"):
        return _NoServiceError(f"could not connect ({str(cause) or 'timed out'})")
    if isinstance(error, package.APITimeoutError):
        return AttemptError("nothing arrived within the timeout")
    return AttemptError(f"the connection broke ({type(cause).__name__})")


def _backoff(tries: int, most: float) -> float:
    return min(0.5 * 2.0 ** min(tries, 10), most) * random.uniform(0.75, 1)


def _estimated(payload: bytes, response: ModelResponse) -> Tokens:
    """A server that reports no usage must still spend a budget: four bytes to a token."""
    without_images = re.sub(rb"[A-Za-z0-9+/]{4000,}", b"", payload)
    written = text_of(response.content) + "".join(to_json(c.arguments) for c in response.tool_calls)
    return Tokens(math.ceil(len(without_images) / 4), math.ceil(len(written) / 4))


def _told(request: ModelRequest, text: str | None) -> ModelRequest:
    if text is None:
        return request
    return dataclasses.replace(request, messages=[*request.messages, Message(text)])


def _without_force(request: ModelRequest) -> ModelRequest:
    """Ask in words for the call that the model refuses to be forced into."""
    wanted = "a tool" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
    return _told(dataclasses.replace(request, tool_choice=None), f"Reply by calling {wanted}.")


def _written_calls(text: str) -> list[ToolCall]:
    """The calls in the text after a `<tool_call>` tag, up to where the model invents results."""
    calls = []
    for written in text.split("<tool_call>"):
        inside, _, after = written.partition("</tool_call>")
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            fields = json.loads(inside)
            calls.append(tool_call(None, fields["name"], fields.get("arguments")))
        if after.strip():
            break
    return calls
