"""An input file or pipe: tells its format and hands it to the right reader."""

import gzip
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from logitpack.errors import InputError
from logitpack.jobs.reading import delimited, plain
from logitpack.jobs.reading.header import DELIMITERS, find_header, first_cells, require_header
from logitpack.jobs.reading.json_rows import read_json
from logitpack.jobs.reading.parquet import read_parquet
from logitpack.jobs.reading.streams import UNMARKED_UTF16, decode, fault_in, unpack
from logitpack.jobs.rows import LIKELY_CONTEXTS, MAX_ROW_SIZE, Columns, Request, Row

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_SUFFIXES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "txt": "text", "md": "text"}
_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')
_NO_ROWS = re.compile(r"\s*(\[\s*)?\]?\s*$")

logger = logging.getLogger("logitpack")


@dataclass(frozen=True)
class Dialect:
    """What the user says of a file. The rest is worked out from its name and its start."""

    format: str | None = None
    lines: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(f"--format takes {', '.join(FORMATS)}, not {self.format!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter takes one character, not {self.delimiter!r}")


class Source:
    """The requests in a file, or on standard input if the path is `-`."""

    def __init__(self, path: Path, columns: Columns, dialect: Dialect) -> None:
        self.path = None if str(path) == "-" else path
        self.name = str(self.path or "standard input")
        self.columns = columns
        self.dialect = dialect
        self.parquet: Path | None = None  # where the rows are, once they prove to be Parquet
        self._copies = ExitStack()
        self._notes: set[str] = set()
        if self.path is not None and not self.path.exists():
            raise InputError(f"{self.name}: there is no such file")
        if self.path is not None and self.path.is_dir():
            raise InputError(f"{self.name} is a folder; name one file in it")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._copies.close()

    @property
    def is_repeatable(self) -> bool:
        return self.path is not None and self.path.is_file()

    def reads(self, path: Path) -> bool:
        """Whether the rows come from `path`, by name or as redirected standard input."""
        try:
            own = self.path.stat() if self.path else os.fstat(sys.stdin.fileno())
            return os.path.samestat(own, path.stat())
        except OSError:
            return False

    def requests(self) -> Iterator[Request]:
        """Every row from the start. A fault that leaves the later rows in doubt is raised."""
        place = without_context = None
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self.path.open("rb")) if self.path else _stdin()
                for row in self._read(stream):
                    place = row.place
                    request = self.columns.request(row)
                    if request.kind == "choices" and not self.columns.has_context(row.fields):
                        self._refuse_unnamed_context(row)
                        without_context = without_context or row.place
                        self._note(
                            f"{without_context}: scoring choices with no context; "
                            "pass --context-column if a column holds one"
                        )
                    yield request
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            where = f" after {place}" if place else ""
            raise InputError(
                f"{self.name}: the gzip data is cut short or damaged{where}"
            ) from error
        except UnicodeError as error:
            raise InputError(f"{self.name}: {error}; pass another --encoding") from error

    def _refuse_unnamed_context(self, row: Row) -> None:
        """Only a flag that names the default column says that the choices have no context."""
        if self.columns.choices in ((), ("choices",)):
            return
        others = (name for name in row.fields if name not in self.columns.choices)
        if likely := [name for name in others if name.strip().lower() in LIKELY_CONTEXTS]:
            raise InputError(
                f"{row.place}: {likely[0]!r} may be the context of the choices; pass "
                f"--context-column {likely[0]!r} if it is, or rename that column to score the "
                "choices with no context"
            )

    def _read(self, stream: io.BufferedIOBase) -> Iterator[Row]:
        first_bytes, content = unpack(stream)
        if first_bytes.startswith(b"PAR1\x15") or self._stated_format() == "parquet":
            self.parquet = self.parquet or self._seekable(first_bytes, content)
            return read_parquet(self.parquet)
        head, text = decode(first_bytes, content, self.dialect.encoding)
        if text.encoding in UNMARKED_UTF16 and not self.dialect.encoding:
            self._note(f"taking its encoding to be {text.encoding}; pass --encoding if it is not")
        format = self._choose_format(head)
        if self.dialect.lines and format != "text":
            raise InputError(f"--lines is for plain text; add --format text to read {format} so")
        if format in ("csv", "tsv"):
            return self._read_table(head, text, format)
        text.reconfigure(newline=None)
        if format == "text":
            read = plain.read_lines if self.dialect.lines else plain.read_document
            return read(text, self.columns.text or "text")
        return read_json(head, text)

    def _read_table(self, head: str, text: IO[str], format: str) -> Iterator[Row]:
        if not head.strip():
            return iter(())
        quotes = self.dialect.quotes is not False
        header = require_header(head, self.columns, self._delimiters(format), quotes)
        if header.line > 1:
            self._note(f"taking line {header.line} as the header, and skipping what is above it")
        return delimited.read_table(head, text, header, quotes=self.dialect.quotes)

    def _delimiters(self, format: str) -> str:
        """The delimiters to try. A table of one column fits them all, and gets the first."""
        return self.dialect.delimiter or ("\t" if format == "tsv" else "") + DELIMITERS

    @property
    def _suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix.removeprefix(".")

    def _stated_format(self) -> str | None:
        suffix = self._suffix
        return self.dialect.format or (suffix if suffix in FORMATS else _SUFFIXES.get(suffix))

    def _choose_format(self, head: str) -> str:
        stated = self._stated_format()
        if self.dialect.format or self.dialect.lines or stated not in (None, "text"):
            return stated or "text"
        if self.dialect.delimiter:
            return "csv"
        quotes = self.dialect.quotes is not False
        header = find_header(head, self.columns, self._delimiters("csv"), quotes)
        if header is not None and header.may_be_prose:
            if stated is None and not self.columns.are_named and not _JSON_ROWS.match(head):
                self._note(f"line {header.line} could be a header; pass --format csv if it is one")
            header = None
        if stated == "text":
            # Excel gives tab-separated tables this suffix.
            if header and header.delimiter == "\t":
                self._note("reading it as a table; pass --format text if it is a document")
                return "tsv"
            if header and self.columns.are_named:  # only a table has columns to name
                return "csv"
            # A Markdown document may well show a table.
            if self._suffix != "md" and (header or _JSON_ROWS.match(head)):
                likely = "json" if _JSON_ROWS.match(head) else "csv"
                raise InputError(
                    f"it is named as a document, but seems to hold rows; pass --format {likely} "
                    "to score each row, or --format text to score it as one document"
                )
            return "text"
        if _JSON_ROWS.match(head) or _NO_ROWS.match(head):
            return "json"
        if self.columns.are_named:  # only a table has columns to name
            return "csv"
        if header is None and (cells := first_cells(head)) and not self.columns.match(cells):
            raise InputError(
                f"it seems to be a table: {self.columns.lacking(cells)}, "
                "or pass --format text to score it as one document"
            )
        format = "csv" if header else "text"
        self._note(f"reading it as {format}; pass --format if it is something else")
        return format

    def _seekable(self, first_bytes: bytes, content: IO[bytes]) -> Path:
        """Parquet is read from its end, so what is piped or gzipped is first copied to disk."""
        if self.path is not None and self.is_repeatable:
            with self.path.open("rb") as file:
                if file.read(4) == first_bytes[:4]:
                    return self.path
        copy = Path(self._copies.enter_context(tempfile.TemporaryDirectory())) / "input.parquet"
        with copy.open("wb") as target:
            shutil.copyfileobj(content, target)
        return copy

    def _note(self, note: str) -> None:
        if note not in self._notes:  # a file is read twice
            self._notes.add(note)
            logger.info("%s: %s", self.name, note)


def read_standard_input() -> str:
    """All of it, decoded as a text file is."""
    _, stream = decode(*unpack(_stdin()), encoding=None)
    stream.reconfigure(newline=None)
    text = stream.read(MAX_ROW_SIZE + 1)
    if fault_in(text):
        raise InputError(
            f"standard input must be UTF-8 text of at most {MAX_ROW_SIZE:,} characters"
        )
    return text


def _stdin() -> io.BufferedIOBase:
    return sys.stdin.buffer  # type: ignore[return-value]
