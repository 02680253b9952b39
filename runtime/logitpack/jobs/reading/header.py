"""Finds the header of a CSV or TSV table, and tells it from a title or a line of prose."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from logitpack.errors import InputError
from logitpack.jobs.rows import FALLBACK_KINDS, Columns

_COLUMN_NAME = re.compile(r"[^\W\d]\w*(?:[ .-]\w+){0,2}")
DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
_SAMPLE = 20  # records below a header that are looked at


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int  # later than `line` if a quoted name holds a line break
    names: list[str]
    delimiter: str
    may_be_prose: bool = False  # it is a header only if the file is known to be a table
    commas_are_text: bool = False
    is_fenced: bool = False  # the table was copied with the Markdown code fence around it


def find_header(head: str, columns: Columns, delimiters: str, quotes: bool) -> Header | None:
    """The first record that names the columns and is not a title, split by one of `delimiters`."""
    lines = _lines(head)
    fitting = [each for each in _candidates(lines, delimiters, quotes) if columns.match(each.names)]
    if not fitting:
        return None
    usual = [each for each in fitting if set(columns.match(each.names)) - set(FALLBACK_KINDS)]
    fitting = usual or fitting
    header = fitting[0]
    for later in fitting:
        if later.line > header.last_line and _is_title(header, later, columns, lines):
            header = later
    is_fenced = header.line == 2 and lines[0].startswith("```")
    return replace(header, may_be_prose=_may_be_prose(header, columns, lines), is_fenced=is_fenced)


def require_header(head: str, columns: Columns, delimiters: str, quotes: bool) -> Header:
    """The header of a file that is known to be a table."""
    lines = _lines(head)
    header = find_header(head, columns, delimiters, quotes)
    if header is None:
        candidates = islice(_candidates(lines, delimiters, quotes), 12)
        likeliest = max(candidates, key=lambda each: len(each.names))
        raise InputError(f"line {likeliest.line}: {columns.lacking(likeliest.names)}")
    for name in filter(str.strip, header.names):
        if header.names.count(name) > 1:
            raise InputError(f"line {header.line}: two columns are called {name!r}; rename one")
    if len(delimiters) == 1:  # the user gave it
        return header
    padded = [name.startswith(" ") for name in header.names[1:]]
    if padded and all(padded):
        raise InputError(
            f"line {header.line}: the header has a space after each separator, so a space that "
            "starts a cell may or may not be text; save the file without them, or pass "
            f"--delimiter {header.delimiter!r} to score every space"
        )
    wider = _wider_table_below(header, lines)
    if wider is not None and not _is_exact(header, columns):
        separator = "that the text does not hold"
        if len(header.names) > 1:
            separator = f"of {header.delimiter!r}"
        raise InputError(
            f"line {header.line}: {header.names[0]!r} may be the header or a title, since the "
            f"lines below have more cells, separated by {wider!r}; if it is a title, name a column "
            "of the real header with --text-column, and if it is the header, pass a --delimiter "
            + separator
        )
    # Where spreadsheets separate cells with semicolons, they leave commas unquoted.
    one_column = len(header.names) == 1 and header.delimiter == ","
    return replace(header, commas_are_text=one_column and wider != ",")


def first_cells(head: str) -> list[str] | None:
    """The header of a text that is laid out as a table, whatever its columns are called."""
    lines = _lines(head)
    delimiter = _regular_delimiter(lines)
    cells = [] if delimiter is None else _records(lines, delimiter)[0]
    return cells if cells and all(map(_COLUMN_NAME.fullmatch, filter(None, cells))) else None


def _lines(head: str) -> list[str]:
    return io.StringIO(head, newline=None).readlines()


def _candidates(lines: list[str], delimiters: str, quotes: bool) -> Iterator[Header]:
    """The record that starts on each of the first lines, as each delimiter splits it."""
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in delimiters:
            names, count = next(csv.reader([line], delimiter=delimiter)), 1
            if quotes:
                with suppress(csv.Error):
                    reader = csv.reader(lines[index:], delimiter=delimiter, strict=True)
                    names, count = next(reader), reader.line_num
            yield Header(index + 1, index + count, names, delimiter)


def _records(lines: list[str], delimiter: str) -> list[list[str]]:
    """The first records that are not blank."""
    return list(islice(filter(any, csv.reader(lines, delimiter=delimiter)), _SAMPLE))


def _has_rows(header: Header, lines: list[str]) -> bool:
    """Whether most records below the header have as many cells as it has."""
    below = _records(lines[header.last_line :], header.delimiter)
    fits = [len(cells) == len(header.names) for cells in below]
    return sum(fits) > len(fits) / 2


def _is_padded(cells: list[str]) -> bool:
    """Whether a space follows a separator, as it follows a comma in a sentence."""
    return any(cell.startswith(" ") for cell in cells[1:])


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _count_matched(header: Header, columns: Columns) -> int:
    """How many of the wanted columns the header names. Two are hardly a coincidence."""
    kinds = columns.match(header.names)
    usual = [names for kind, names in kinds.items() if kind not in FALLBACK_KINDS]
    return max(map(len, usual or kinds.values()))


def _is_exact(header: Header, columns: Columns) -> bool:
    """Whether the header is just a wanted column's name, spelt as a title would not be."""
    return len(header.names) == 1 and (header.names[0],) in columns.match(header.names).values()


def _is_title(first: Header, later: Header, columns: Columns, lines: list[str]) -> bool:
    """Whether `first` only happens to hold a column's name, and `later` is the real header."""
    if _count_matched(later, columns) > _count_matched(first, columns):
        return True
    stands_alone = _count_filled(first.names) == 1 and bool(first.names[0].strip())
    is_wider = _count_filled(later.names) > 1 and not _is_padded(later.names)
    return stands_alone and is_wider and _has_rows(later, lines)


def _may_be_prose(header: Header, columns: Columns, lines: list[str]) -> bool:
    if list(columns.match(header.names)) == ["messages"]:
        return "role" not in "".join(lines[header.last_line : header.last_line + _SAMPLE])
    if len(header.names) == 1:
        # A heading has a capital or other text above it, and paragraphs have blank lines between.
        records = csv.reader("".join(lines).strip().splitlines(keepends=True))
        has_paragraphs = not all(islice(records, _SAMPLE))
        is_first = not "".join(lines[: header.line - 1]).strip()
        return has_paragraphs or not (is_first and _is_exact(header, columns))
    if _is_padded(header.names) and _count_matched(header, columns) == 1:
        is_sentence = any(" " in name.strip() for name in header.names)
        return is_sentence or header.line > 1 or not _has_rows(header, lines)
    return header.line > 1 and not _has_rows(header, lines)


def _wider_table_below(header: Header, lines: list[str]) -> str | None:
    """The delimiter of a table of several columns that starts below a header with one name."""
    if _count_filled(header.names) > 1 or not header.names[0].strip():
        return None
    return _regular_delimiter(lines[header.last_line :])


def _regular_delimiter(lines: list[str]) -> str | None:
    """The delimiter that splits the first records into equal numbers of cells, more than one."""
    for delimiter in DELIMITERS:
        records = _records(lines, delimiter)
        is_regular = len(records) > 1 and len(set(map(len, records))) == 1
        if is_regular and _count_filled(records[0]) > 1 and not _is_padded(records[0]):
            return delimiter
    return None
