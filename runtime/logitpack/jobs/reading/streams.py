"""From bytes to lines: compression, encodings and the limit on a line's size."""

import codecs
import gzip
import io
import math
import re
from collections.abc import Iterator
from typing import IO, Any

import charset_normalizer

from logitpack.errors import InputError
from logitpack.jobs.rows import MAX_ROW_SIZE, TOO_LARGE

HEAD_SIZE = 1 << 16  # how much of a file is looked at to tell its form

# Bytes that do not decode become this lone surrogate, which no valid text holds. So the fault is
# found in the row that has it, and not in whichever row was being read when the buffer filled.
_UNDECODABLE = "\udcff"
codecs.register_error("logitpack.mark", lambda error: (_UNDECODABLE, error.end))

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts with UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
UNMARKED_UTF16 = {"utf_16_le": 1, "utf_16_be": 0}  # which byte of each pair is the high one
# In UTF-16, these are the high bytes of Latin, Greek, Cyrillic, Hebrew, Arabic and Thai letters.
_HIGH_BYTES = re.compile(rb"[\x00-\x06\x0e]")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV or text",
    b"%PDF-": "a PDF; save it as text",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    b"BZh91AY": "compressed with bzip2; pipe it through bzcat",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
}


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)


def unpack(stream: io.BufferedIOBase) -> tuple[bytes, IO[bytes]]:
    """The first bytes of the content, and all of it, with any gzip layer taken off."""
    head = stream.read(HEAD_SIZE)
    whole = io.BufferedReader(_Rewound(head, stream))
    return unpack(gzip.GzipFile(fileobj=whole)) if head.startswith(b"\x1f\x8b") else (head, whole)


def decode(head: bytes, stream: IO[bytes], encoding: str | None) -> tuple[str, io.TextIOWrapper]:
    """The first characters of the text, and all of it, with line ends as they are."""
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"the file is {description}")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
    encoding = next(marked, encoding) or _guess_encoding(head)
    try:
        text = io.TextIOWrapper(stream, encoding, errors="logitpack.mark", newline="")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown; try cp1252 or utf-16-le") from None
    return head.decode(encoding, errors="ignore"), text


def _guess_encoding(head: bytes) -> str:
    """UTF-8, unless the library finds UTF-16.

    Left to itself, the library takes a formula such as "x$-7" for Chinese in UTF-16, and rules out
    UTF-8 for one damaged or cut character. So it is offered only a byte order whose high bytes
    occur, and is shown a letter in place of each byte that could fail to decode.
    """
    offered = [name for name, high in UNMARKED_UTF16.items() if _HIGH_BYTES.search(head[high::2])]
    match = charset_normalizer.from_bytes(
        re.sub(rb"[\x80-\xff]", b"a", head),
        cp_isolation=["utf_8", *offered],
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    encoding = match.encoding if match else "utf_8"
    text = head.decode(encoding, errors="replace")
    if text.count("\0") > len(text) / 4:
        raise InputError("the file is full of zero bytes; if it is text, pass its --encoding")
    return encoding


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Lines with their ends. One that is over the limit comes cut short, though still over it."""
    number = 0
    while line := text.readline(MAX_ROW_SIZE + 2):
        number += 1
        yield number, line
        while len(line) > MAX_ROW_SIZE and not line.endswith(("\n", "\r")):
            line = text.readline(MAX_ROW_SIZE + 2)


def fault_in(text: str) -> str | None:
    """Why the text of a row cannot be used, whatever its format."""
    if len(text) > MAX_ROW_SIZE:
        return TOO_LARGE
    if _UNDECODABLE in text:
        return "some bytes do not decode; save the file as UTF-8, or pass --encoding (cp1252, ...)"
    return None
