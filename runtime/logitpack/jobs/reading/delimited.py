"""CSV and TSV. Every cell is text, exactly as written: nothing is trimmed or converted."""

import csv
import re
import reprlib
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO

from logitpack.errors import InputError
from logitpack.jobs.reading.header import Header
from logitpack.jobs.reading.streams import fault_in, numbered_lines
from logitpack.jobs.rows import MAX_ROW_SIZE, TOO_LARGE, Row

_NO_DELIMITER = "\uffff"  # the csv module needs one, and Unicode keeps this out of text
_QUOTE_REMEDY = "quote the cell and double the quotes in it, or pass --no-quotes if none is quoted"


def read_table(head: str, text: IO[str], header: Header, *, quotes: bool | None) -> Iterator[Row]:
    """If `quotes` is None, they enclose cells, unless the file leaves that in doubt."""
    # A file with no bare \n at all has had every line end converted, those inside cells too.
    converted = re.search(r"(?<!\r)\n", head) is None
    line_end = "\r\n" if "\r\n" in head else "\r"
    for number, source, cells in _records(text, header, quotes is not False):
        place = f"line {number}"
        if cells is not None and _is_blank(cells, source, header):
            continue
        if fault := fault_in(source) or _misfit(cells, header):
            yield Row(place, {}, fault)
            continue
        assert cells is not None
        if quotes is None and _may_be_several_rows(source, header):
            raise InputError(
                f"{place}: quotes join lines that could each be a row; pass --no-quotes if quotes "
                "in this file are text, or --quotes if they enclose cells"
            )
        if converted and any(line_end in cell for cell in cells):
            warnings.warn(f"line breaks in cells are {line_end!r}; reading '\\n'", stacklevel=1)
            cells = [cell.replace(line_end, "\n") for cell in cells]
        yield Row(place, _name_cells(cells, header))


def _records(
    text: IO[str], header: Header, quotes: bool
) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each record's first line number, its text, and its cells unless its quotes are wrong."""
    start, size = header.last_line + 1, 0
    held: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size
        for _, line in islice(numbered_lines(text), header.last_line, None):
            held.append(line)
            size += len(line)
            if size > MAX_ROW_SIZE:  # fatal, as there is no telling where the next row starts
                raise InputError(f"line {start}: {TOO_LARGE}, or a quote is never closed")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    delimiter = _NO_DELIMITER if header.commas_are_text else header.delimiter
    reader = csv.reader(feed(), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(held) > 1:
                raise InputError(f"line {start}: a quote is left open; {_QUOTE_REMEDY}") from None
            cells = None
        yield start, "".join(held), cells
        start, size = start + len(held), 0
        held.clear()


def _is_blank(cells: list[str], source: str, header: Header) -> bool:
    """Whether to skip a record. In a table of one column, a quoted "" is a row with empty text."""
    if header.is_fenced and source.strip() == "```":
        return True
    if header.commas_are_text and cells == [","]:  # A list of words may have a comma on a row.
        return False
    if len(cells) == 1 and (source.isspace() or not source.strip(header.delimiter + "\r\n")):
        return True
    return not any(cells) and not len(cells) == len(header.names) == 1


def _may_be_several_rows(source: str, header: Header) -> bool:
    """Many TSV files never quote, so a text that opens with a quote swallows the rows after it."""
    tabs = len(header.names) - 1
    if header.delimiter != "\t" or not tabs:
        return False
    lines = source.rstrip("\r\n").split("\n")
    return len(lines) > 1 and all(line.count("\t") == tabs for line in lines)


def _misfit(cells: list[str] | None, header: Header) -> str | None:
    if cells is None:
        return f"a quote is out of place; {_QUOTE_REMEDY}"
    if len(cells) == 1 < len(header.names):
        return (
            f"{reprlib.repr(cells[0])} is one cell, and the header has {len(header.names)}; "
            "remove the line, or if it belongs to a cell above, put that cell in quotes"
        )
    if len(cells) != len(header.names):
        return (
            f"the header has {len(header.names)} cells and this row {len(cells)}; "
            f"a cell that holds {header.delimiter!r} or a line break must be in quotes"
        )
    if len(cells) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header.names:
        return "the row repeats the header, as when files are joined; remove it"
    return None


def _name_cells(cells: list[str], header: Header) -> dict[str, str]:
    """A column without a name, such as pandas' index, is kept where it has a value."""
    return {
        name if name.strip() else f"column_{number}": cell
        for number, (name, cell) in enumerate(zip(header.names, cells, strict=True), start=1)
        if cell or name.strip()
    }
