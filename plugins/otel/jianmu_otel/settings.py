"""The `otel` section of the configuration."""

from __future__ import annotations

import os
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
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("The endpoint is a base URL, such as http://localhost:4318.")
        return url.rstrip("/").removesuffix("/v1/traces")

    @property
    def describes_an_exporter(self) -> bool:
        """Whether it says where or how to export, which an application's provider would ignore."""
        return bool(self.endpoint or self.protocol or self.headers or self.service_name)
