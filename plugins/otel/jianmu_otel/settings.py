"""The `otel` section of the configuration."""

from __future__ import annotations

import os
import re
from typing import Literal
from urllib.parse import urlsplit

import pydantic

from jianmu_core.config import Section

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def _capture_by_default() -> bool:
    return os.environ.get(_CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


class Settings(Section):
    """What is left out comes from the standard `OTEL_*` variables."""

    endpoint: str | None = None
    protocol: Literal["http/protobuf", "grpc"] | None = None
    headers: dict[str, str] = pydantic.Field({}, repr=False)
    service_name: str | None = None
    metrics: bool = True
    capture_content: bool = pydantic.Field(default_factory=_capture_by_default)

    @pydantic.field_validator("endpoint")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        # Reading `port` refuses one that is not a number. A query would swallow the signal's path.
        is_base = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        if parts.scheme not in ("http", "https") or not is_base:
            raise ValueError("The endpoint is a base URL, such as http://localhost:4318.")
        return url.rstrip("/").removesuffix("/v1/traces")

    @pydantic.field_validator("headers")
    @classmethod
    def _sendable(cls, headers: dict[str, str]) -> dict[str, str]:
        """An exporter would lose every span to a bad header, and log its value."""
        # A token from a file often ends in a newline, and gRPC refuses a name with capitals.
        tidied = {name.lower(): value.strip() for name, value in headers.items()}
        for name, value in tidied.items():
            if not re.fullmatch(r"[\w.-]+:[ -~]*", f"{name}:{value}", re.ASCII):
                raise ValueError(f"The header {name!r} must be one line of ASCII.")
        return tidied

    @property
    def describes_an_exporter(self) -> bool:
        """Whether it says where or how to export, which an application's provider would ignore."""
        return bool(self.endpoint or self.protocol or self.headers or self.service_name)
