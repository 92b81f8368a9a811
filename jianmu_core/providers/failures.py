"""Reading a provider's errors: what went wrong, and whether it can pass."""

from __future__ import annotations

import contextlib
import email.utils
import math
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from jianmu_core.providers.content import text_of

_OUT_OF_FUNDS = re.compile("insufficient_quota|credit_balance|spend_limit|usage_limit")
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


class NoServiceError(AttemptError):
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


def from_sdk(error: Any, package: Any, http: Any) -> AttemptError:
    """Read an error of the SDK *package*, or one of its HTTP library that it let through."""
    if isinstance(error, package.APIStatusError):
        return AttemptError.of(error.body, error.status_code, error.response.headers)
    if isinstance(error, package.APIConnectionError):
        error = error.__cause__
    elif isinstance(error, package.APIError):
        return AttemptError.of(error.body)
    if isinstance(error, http.ConnectError | http.ConnectTimeout | http.ProxyError):
        return NoServiceError(f"could not connect ({str(error) or 'timed out'})")
    if isinstance(error, http.TimeoutException):
        return AttemptError("nothing arrived within the timeout")
    return AttemptError(f"the connection broke ({type(error).__name__})")


def backoff(tries: int, most: float) -> float:
    """The seconds to wait when the server names none. Jitter keeps many agents out of step."""
    return min(0.5 * 2.0 ** min(tries, 10), most) * random.uniform(0.75, 1)
