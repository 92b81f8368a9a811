"""Reading files as UTF-8, and refusing those that are not."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO

from jianmu_sandbox.errors import NotUtf8Error

MAX_LINE_LENGTH = 1_000_000
_SAMPLE = 8000
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def decoded(path: str, data: bytes) -> str:
    """A whole file's text."""
    _check_start(path, data[:_SAMPLE])
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _other_encoding(path, error) from None


def lines(path: str, file: BinaryIO) -> Iterator[str]:
    """A file's lines, read as they are needed. A very long line comes in pieces."""
    _check_start(path, _start_of(file))
    with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        try:
            while line := text.readline(MAX_LINE_LENGTH):
                yield line
        except UnicodeDecodeError as error:
            raise _other_encoding(path, error) from None


def is_binary(file: BinaryIO) -> bool:
    """Whether a file is text in no encoding, by the rule that git uses."""
    start = _start_of(file)
    return b"\0" in start and not start.startswith(_WIDE_MARKS)


def _start_of(file: BinaryIO) -> bytes:
    start = file.read(_SAMPLE)
    file.seek(0)
    return start


def _check_start(path: str, start: bytes) -> None:
    if start.startswith(_WIDE_MARKS):
        raise NotUtf8Error(f"{path!r} is not UTF-8 text, but UTF-16 or UTF-32. Convert it first.")
    if b"\0" in start:
        raise NotUtf8Error(f"{path!r} is not UTF-8 text: it has NUL bytes, as binary files do.")


def _other_encoding(path: str, error: UnicodeDecodeError) -> NotUtf8Error:
    return NotUtf8Error(
        f"{path!r} is not UTF-8 text: it has the byte 0x{error.object[error.start]:02x} where "
        "UTF-8 cannot. If it is in another encoding, such as GBK, convert it first, as with "
        "`iconv -f GBK -t UTF-8`."
    )
