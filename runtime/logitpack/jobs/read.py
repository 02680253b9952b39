"""What every reader starts from, an open and decoded file, and the readers of JSON and text."""

import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import webencodings

from logitpack.errors import InputError
from logitpack.jobs import FORMATS
from logitpack.jobs.rows import MAX_ROW_SIZE, MAX_SKIPPED_SIZE, TOO_LARGE, Columns, Row

HEAD_SIZE = 1 << 16  # This much of a file is looked at to tell its form.

# Bytes that do not decode become this lone surrogate, which no valid text holds. So the fault is
# found in the row that has it, and not in whichever row was being read when the buffer filled.
_UNDECODABLE = "\udcff"
codecs.register_error("logitpack.mark", lambda error: (_UNDECODABLE, error.end))

_COMPRESSED = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
}
_UNREADABLE = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file; save it as xlsx, CSV or text",
    rb"\x04\x22\x4d\x18": "compressed with lz4; pipe it through lz4cat",
    rb"%PDF-": "a PDF; save it as text",
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive; unpack it",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
}
_CONTROLS = re.compile(r"[\x00\x02-\x08\x0e-\x1a]")
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_LONGEST_LITERAL = 16  # An error this near the end of the buffer may be a literal cut in two.


@dataclass(frozen=True)
class Dialect:
    """What the user says of a file. The rest is worked out from its name and its start.

    Its `repr` goes into a record's `input_checksum`, so the names here must not change.
    """

    format: str | None = None
    lines: bool = False
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(f"--format takes {', '.join(FORMATS)}, not {self.format!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter takes one character, not {self.delimiter!r}")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown; try cp1252") from None


@dataclass
class OpenFile:
    """What the reader of a format is given."""

    format: str
    stream: Any  # It gives text with its own line ends, or for a binary format, bytes.
    head: str  # These are the first characters of the text, which `stream` still has.
    columns: Columns
    dialect: Dialect
    note: Callable[[str], None]  # It tells the user of a guess that the reader has made.
    # A reader sets these if the file has them, so that an output can keep them.
    header: list[str] = field(default_factory=list)
    schema: pa.Schema | None = None


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._unread.readinto(buffer)):
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._unread = io.BytesIO(chunk)
        return count


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    """With `read1`, a slow pipe's rows do not wait for a whole chunk."""
    return iter(partial(getattr(stream, "read1", stream.read), HEAD_SIZE), b"")


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and a stream that still has them, since a pipe cannot seek."""
    head = b""
    while len(head) < HEAD_SIZE and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:HEAD_SIZE], io.BufferedReader(_ChunkReader(chain([head], chunks)))


def unpack(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes of the content, and all of it, with any compression taken off."""
    head, stream = _peek(chunks_of(stream))
    for compression, magic in _COMPRESSED.items():
        if re.match(magic, head):
            return unpack(io.BufferedReader(_ChunkReader(_decompress(stream, compression))))
    for magic, description in _UNREADABLE.items():
        if re.match(magic, head):
            raise InputError(f"the file is {description}")
    return head, stream


def _decompress(stream: IO[bytes], compression: str) -> Iterator[bytes]:
    try:
        if compression == "xz":
            yield from _decompress_xz(stream)
        elif compression == "gzip":  # Arrow refuses the zeros that pad some files.
            yield from chunks_of(gzip.GzipFile(fileobj=stream))  # type: ignore[arg-type]
        else:
            yield from chunks_of(pa.input_stream(stream, compression=compression))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if "too much memory" in str(error):
            raise InputError("its window is too long; pipe it through zstdcat --long=31") from error
        raise InputError(f"the {compression} data is cut short or damaged ({error})") from error


def _decompress_xz(stream: IO[bytes]) -> Iterator[bytes]:
    """Arrow lacks xz, and `lzma.open` ends without an error at a later stream that is damaged."""
    xz = lzma.LZMADecompressor()
    for chunk in chunks_of(stream):
        while chunk.lstrip(b"\0") if xz.eof else (chunk or not xz.needs_input):
            if xz.eof:  # Zeros may pad a stream.
                xz, chunk = lzma.LZMADecompressor(), chunk.lstrip(b"\0")
            yield xz.decompress(chunk, HEAD_SIZE)
            chunk = xz.unused_data
    if not xz.eof:
        raise EOFError("it has no end marker")


def decode(stream: IO[bytes], encoding: str) -> tuple[str, io.TextIOWrapper]:
    """The first characters of the text, and all of it. A byte-order mark overrides `encoding`."""
    named = webencodings.Encoding(encoding, codecs.lookup(encoding))
    pieces, _ = webencodings.iter_decode(chunks_of(stream), named, "logitpack.mark")
    start, stream = _peek(piece.encode(errors="surrogatepass") for piece in pieces)
    head = start.decode(errors="ignore")
    if len(_CONTROLS.findall(head)) > len(head) / 6:
        raise InputError(
            "the file is full of zero bytes or control characters; if it is text, save it as "
            "UTF-8, or pass its --encoding, such as utf-16-le"
        )
    return head, io.TextIOWrapper(stream, "utf-8", "surrogatepass", newline="")


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Lines with their ends. One that is over the limit comes cut short, though still over it."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 2), ""), start=1):
        yield number, line
        size = len(line)
        while len(line) > MAX_ROW_SIZE and not line.endswith(("\n", "\r")):
            line = text.readline(MAX_ROW_SIZE + 2)
            if (size := size + len(line)) > MAX_SKIPPED_SIZE:
                raise InputError(f"line {number}: {TOO_LARGE}, and too large to skip; remove it")


def fault_in(text: str) -> str | None:
    """Why the text of a row cannot be used, whatever its format."""
    if len(text) > MAX_ROW_SIZE:
        return TOO_LARGE
    if _UNDECODABLE in text:
        return "some bytes do not decode; save the file as UTF-8, or pass --encoding (cp1252, ...)"
    return None


def read_text(file: OpenFile) -> Iterator[Row]:
    """The whole text as one document, or with `--lines`, each line that is not blank."""
    file.stream.reconfigure(newline=None)
    column = file.columns.text or "text"
    if file.dialect.lines:
        for number, line in numbered_lines(file.stream):
            if fault := fault_in(line):
                yield Row(f"line {number}", {}, fault)
            elif not line.isspace():
                yield Row(f"line {number}", {column: line.removesuffix("\n")})
        return
    document = file.stream.read(MAX_ROW_SIZE + 1)
    if len(document) > MAX_ROW_SIZE:
        raise InputError(f"{TOO_LARGE}; split the text, or pass --lines to score each line")
    for number, line in enumerate(document.split("\n"), start=1):
        if fault := fault_in(line):
            raise InputError(f"line {number}: {fault}")
    yield Row("line 1", {column: document})


class _Ambiguous(dict[str, Any]):
    """An object that gives `key` twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        fields = _Ambiguous(fields)
        [(fields.key, _)] = Counter(key for key, _ in pairs).most_common(1)
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def read_json(file: OpenFile) -> Iterator[Row]:
    """One object a line, or else arrays of objects, or indented objects one after another."""
    file.stream.reconfigure(newline=None)
    if re.match(r"\s*(\[|\{[ \t]*[\r\n])", file.head):
        yield from _read_json_values(file.stream)
        return
    for number, line in numbered_lines(file.stream):
        place = f"line {number}"
        if fault := fault_in(line):
            yield Row(place, {}, fault)
        elif line := line.removeprefix("\ufeff").rstrip():  # Joined files keep their marks.
            try:
                row = _row(place, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                row = Row(place, {}, _describe(error))
            yield row


def _read_json_values(text: IO[str]) -> Iterator[Row]:
    """The streaming parsers refuse the NaN that Python writes, so `json` decodes row by row."""
    buffer, at = "", 0
    line = 1
    in_array = has_ended = False
    while at < len(buffer) or not has_ended:
        end = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        if end == at and buffer.startswith((",", "]") if in_array else "[", at):
            in_array = buffer[at] != "]"
            end = at + 1
        elif end == at:
            try:
                value, end = _DECODER.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _LONGEST_LITERAL > len(buffer)
                if has_ended or not (is_near_end or error.msg.startswith("Unterminated")):
                    line += buffer.count("\n", at, error.pos)
                    raise InputError(f"line {line}: {_describe(error, column=False)}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"line {line}: {_describe(error)}") from None
            if not has_ended and (end == at or end + _LONGEST_LITERAL > len(buffer)):
                if len(buffer) - at > MAX_ROW_SIZE + _LONGEST_LITERAL:
                    raise InputError(f"line {line}: {TOO_LARGE}")
                more = text.read(max(HEAD_SIZE, len(buffer) - at))  # Doubling keeps this linear.
                buffer, at = buffer[at:] + more, 0
                has_ended = not more
                continue
            fault = fault_in(buffer[at:end])
            yield Row(f"line {line}", {}, fault) if fault else _row(f"line {line}", value)
        line += buffer.count("\n", at, end)
        at = end
    if in_array:
        raise InputError(f"line {line}: expected ',' or ']', but found the end of the file")


def _row(place: str, value: Any) -> Row:
    if isinstance(value, _Ambiguous):
        return Row(place, {}, f"the key {value.key!r} is given twice")
    if not isinstance(value, dict):
        return Row(place, {}, 'a row must be a JSON object, such as {"text": "..."}')
    return Row(place, value)


def _describe(error: Exception, *, column: bool = True) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON is nested too deeply, or has a number with thousands of digits"
    where = f" at column {error.colno}" if column else ""
    found = error.doc[error.pos : error.pos + 20]
    near = f"near {found!r}" if found else "where the text ends"
    return f"not valid JSON{where}, {near}: {error.msg.removesuffix(' at')}"
