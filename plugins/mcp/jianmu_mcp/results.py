"""Tool results, from MCP's form to Jianmu's and back."""

from __future__ import annotations

import json
from typing import Any

from mcp import types

from jianmu_core import is_parts, text_part

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Model providers refuse a whole request that holds any other kind."""


def from_result(result: types.CallToolResult) -> Any:
    """Parts if there is an image, or else the structured value, or else the text."""
    parts = [_part(block) for block in result.content]
    structured = result.structured_content
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    only_text = all(isinstance(block, types.TextContent) for block in result.content)
    if structured is not None and only_text:
        # By the protocol, the text is then a copy for clients that cannot use the value.
        return structured
    if structured is not None and not has_text:
        parts.append(text_part(json.dumps(structured, ensure_ascii=False)))
    if any(part["type"] == "image" for part in parts):
        # Providers refuse an empty part.
        return [part for part in parts if part.get("text") != ""]
    return "\n".join(part["text"] for part in parts)


def error_text(result: types.CallToolResult) -> str:
    """What a failed call's result says."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    structured = result.structured_content
    return "\n".join(texts) or (json.dumps(structured) if structured else "It gave no reason.")


def to_result(output: Any) -> types.CallToolResult:
    """A job's output, as JSON data, for a client."""
    if is_parts(output):
        return types.CallToolResult(content=[_block(part) for part in output])
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    block = _text_block("The job ended with no output." if output is None else text)
    if isinstance(output, dict):
        return types.CallToolResult(content=[block], structured_content=json.loads(block.text))
    return types.CallToolResult(content=[block])


def to_error(text: str) -> types.CallToolResult:
    """A failure that the client's model may read and act on."""
    return types.CallToolResult(content=[_text_block(text)], is_error=True)


def _text_block(text: str) -> types.TextContent:
    # Jianmu keeps half a surrogate pair as it is, but the wire is UTF-8.
    return types.TextContent(text=text.encode(errors="replace").decode())


def _block(part: dict[str, str]) -> types.ContentBlock:
    if part["type"] == "image":
        return types.ImageContent(data=part["data"], mime_type=part["media_type"])
    return _text_block(part["text"])


def _part(block: types.ContentBlock) -> dict[str, str]:
    if isinstance(block, types.TextContent):
        return text_part(block.text)
    if isinstance(block, types.ResourceLink):
        about = f" {block.description}" if block.description else ""
        return text_part(f"[Resource {block.name}: {block.uri}]{about}")
    if not isinstance(block, types.EmbeddedResource):
        return _binary(block.mime_type, block.data, "Data")
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return text_part(f"[Resource {resource.uri}]\n{resource.text}")
    return _binary(resource.mime_type or "unknown", resource.blob, f"Resource {resource.uri}")


def _binary(media_type: str, encoded: str, label: str) -> dict[str, str]:
    if media_type in _IMAGE_TYPES:
        return {"type": "image", "media_type": media_type, "data": encoded}
    size = len(encoded.rstrip("=")) * 3 // 4
    return text_part(f"[{label} of type {media_type}, {size:,} bytes, is not shown.]")
