"""Reads CSV, TSV and workbooks, and tells a table's header from a title or a line of prose."""

import csv
import io
import re
import reprlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import IO, Any, Literal

from logitpack.errors import InputError
from logitpack.jobs.read import OpenFile, fault_in, numbered_lines
from logitpack.jobs.rows import FALLBACKS, MAX_ROW_SIZE, TOO_LARGE, Columns, Fields, Row
from logitpack.jobs.write import needs_guard

_DELIMITERS = ",;\t|"
_MAX_WORKBOOK_BYTES = 1 << 29  # This is its size once it is unpacked.
_COLUMN_NAME = re.compile(r"[^\W\d]\w*(?:[ .-]\w+){0,2}")
_RESULT_COLUMN = re.compile(r".+\.(logprob|mean_kl|surprisal|vector|reward|logits)")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_HEADER_WITHIN = 30  # The header starts within this many lines.
_SAMPLE = 20  # This many records below a header are looked at.
_NO_DELIMITER = "\uffff"  # The csv module needs one, and Unicode keeps this out of text.
_REPEATED_HEADER = "the row repeats the header, as when files are joined; remove it"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, ValueError)
_QUOTE_REMEDY = "quote the cell and double the quotes in it, or pass --no-quotes if none is quoted"


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int  # It is later than `line` if a quoted name holds a line break.
    names: list[str]
    delimiter: str
    may_be_prose: bool = False  # It is a header only if the file is known to be a table.
    commas_are_text: bool = False
    is_fenced: bool = False  # The table was copied with the Markdown code fence around it.

    @cached_property
    def origin(self) -> Literal["table", "output"]:
        """Columns of results show that a job wrote the table."""
        has_words = {"surprisal", "num_tokens"} <= set(self.names)
        return "output" if has_words or any(map(_RESULT_COLUMN.fullmatch, self.names)) else "table"


def read_csv(file: OpenFile) -> Iterator[Row]:
    """Every cell is text, as written. By default quotes enclose cells, unless that is in doubt."""
    head, quotes = file.head, file.dialect.quotes
    if not head.strip():
        return
    # A table of one column fits every delimiter, and gets the first.
    usual = "\t" + _DELIMITERS if file.format == "tsv" else _DELIMITERS
    delimiters = file.dialect.delimiter or usual
    header = _require_header(head, file.columns, delimiters, quotes=quotes is not False)
    file.header = header.names
    if header.line > 1:
        file.note(f"taking line {header.line} as the header, and skipping what is above it")
    # A file with no bare \n at all has had every line end converted, those inside cells too.
    converted = re.search(r"(?<!\r)\n", head) is None
    line_end = "\r\n" if "\r\n" in head else "\r"
    for number, source, cells in _split_records(file.stream, header, quotes=quotes is not False):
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
        fields = _named(cells, header.names)
        if header.origin == "output":
            fields = {_unguarded(name): _unguarded(cell) for name, cell in fields.items()}
        yield Row(place, fields, origin=header.origin)


def _split_records(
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
            if size > MAX_ROW_SIZE:  # This is fatal, since the next row's start is unknown.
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
    return not any(cells) and (len(cells) != 1 or len(header.names) != 1)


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
    if len(cells) == 1 and len(header.names) > 1:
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
        return _REPEATED_HEADER
    return None


def _named(cells: list[Any], names: list[str]) -> Fields:
    """A column without a name, such as pandas' index, is kept where it has a value."""
    return {
        name if name.strip() else f"column_{number}": cell
        for number, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), start=1)
        if cell not in (None, "") or name.strip()
    }


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell[1:]) else cell


def read_workbook(file: OpenFile) -> Iterator[Row]:
    """The rows of the sheet that the user named, or else of the one visible sheet that fits."""
    import openpyxl

    name = file.dialect.sheet
    try:
        archive = zipfile.ZipFile(file.stream)
        _check_archive(archive)
        with warnings.catch_warnings(action="ignore"):  # They are about styles that it drops.
            book = openpyxl.load_workbook(file.stream, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(file.stream, read_only=True, data_only=False)
        sheets = [each for each in book.worksheets if each.sheet_state == "visible" or name]
        if name not in (None, *book.sheetnames):
            raise InputError(f"it has no sheet {name!r}; its sheets are {book.sheetnames}")
        heads = {each.title: _head_of(each) for each in sheets if name in (None, each.title)}
        fitting = [title for title in heads if find_header(heads[title], file.columns, ",")]
        if len(fitting) > 1:
            raise InputError(f"the sheets {fitting} all hold rows; choose one with --sheet")
        # If none fits, the message names the columns of the first that is not empty.
        if titles := fitting or [title for title in heads if heads[title].strip(',"\n')]:
            title = titles[0]
            header = _require_header(heads[title], file.columns, ",\t", quotes=True)
            # A sheet that is streamed does not list its merged cells.
            merged = _MERGED.findall(archive.read(book[title]._worksheet_path))
            yield from _read_sheet(book[title], formulas[title], header, merged)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"the workbook is damaged or cut short ({error})") from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    if "xl/workbook.xml" not in archive.namelist():
        raise InputError(
            "the file is a zip archive, and not an xlsx workbook; unpack or convert it"
        )
    if min(each.header_offset for each in archive.infolist()):
        raise InputError("the file is several workbooks joined; give them as separate inputs")
    if sum(each.file_size for each in archive.infolist()) > _MAX_WORKBOOK_BYTES:
        raise InputError(f"the workbook unpacks to over {_MAX_WORKBOOK_BYTES >> 20} MiB; use CSV")


def _head_of(sheet: Any) -> str:
    """The first rows as CSV, with a line for each."""
    sheet.reset_dimensions()  # Some programs record a wrong size.
    rows = list(islice(sheet.values, _HEADER_WITHIN + _SAMPLE))
    text, width = io.StringIO(), max(map(len, rows), default=0)
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for row in rows:
        cells = ["" if each is None else " ".join(str(each)[:200].split()) for each in row]
        writer.writerow(cells + [""] * (width - len(cells)))
    return text.getvalue()


def _read_sheet(sheet: Any, formulas: Any, header: Header, merged: list[Any]) -> Iterator[Row]:
    """A cell that is merged over several rows holds its value in each."""
    from openpyxl.utils import column_index_from_string

    ends: dict[int, dict[int, int]] = {}  # `ends[first row][column]` is the last row.
    for letters, first, last in merged:
        ends.setdefault(int(first), {})[column_index_from_string(letters.decode()) - 1] = int(last)
    carried: dict[int, tuple[int, Any]] = {}
    formulas.reset_dimensions()
    rows = enumerate(zip(sheet.rows, formulas.values, strict=True), start=1)
    for number, (cells, typed) in islice(rows, header.line - 1, None):
        pairs = [_value_and_text(*each) for each in zip(cells, typed, strict=True)]
        pairs += [(None, "")] * (len(header.names) - len(pairs))
        for column, (last, pair) in carried.items():
            if number <= last:
                pairs[column] = pair
        for column, last in ends.get(number, {}).items():
            if number > header.line and column < len(header.names):
                carried[column] = last, pairs[column]
        values, texts = [value for value, _ in pairs], [text for _, text in pairs]
        if number == header.line:
            names = ["" if value is None else str(value) for value in values]
        elif texts == names and len(names) > 1:
            yield Row(f"row {number}", {}, _REPEATED_HEADER)
        elif any(str(text).strip() for text in texts):
            fields, own = _named(texts, names), _named(values, names)
            yield Row(f"row {number}", fields, origin=header.origin, values=own)


def _value_and_text(cell: Any, typed: Any) -> tuple[Any, str | InputError]:
    """A cell's value, and the text that it shows, or an error if that is not stored."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    # Programs that do not calculate store no result for a formula, or 0.
    if value in (None, 0) and typed != value and cell.data_type == "n":
        remedy = "save the workbook from a spreadsheet program, or store the cell as text"
        own = str(typed) if value is None else value
        return own, InputError(f"is a formula whose result may not be stored; {remedy}")
    if value is None or (isinstance(value, str) and cell.data_type != "e"):
        text = unescape(value or "")
        return None if value is None else text, text
    formats = ("General", "@", "0") if isinstance(value, int) else ("General", "@")
    if isinstance(value, int | float) and cell.number_format in formats:
        return value, str(value).upper() if isinstance(value, int) else f"{value:.15G}"
    return value, InputError(f"holds {value}, which is not stored as text; retype it as text")


def find_header(
    head: str, columns: Columns, delimiters: str = _DELIMITERS, quotes: bool = True
) -> Header | None:
    """The first record that names the columns and is not a title, split by one of `delimiters`."""
    lines = _lines(head)
    fitting = [each for each in _candidates(lines, delimiters, quotes) if columns.match(each.names)]
    if not fitting:
        return None
    usual = [each for each in fitting if set(columns.match(each.names)) - set(FALLBACKS)]
    fitting = usual or fitting
    header = fitting[0]
    for later in fitting:
        if later.line > header.last_line and _is_title(header, later, columns, lines):
            header = later
    is_fenced = header.line == 2 and lines[0].startswith("```")
    return replace(header, may_be_prose=_may_be_prose(header, columns, lines), is_fenced=is_fenced)


def _require_header(head: str, columns: Columns, delimiters: str, quotes: bool) -> Header:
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
    if len(delimiters) == 1:  # The user gave it.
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
    usual = [names for kind, names in kinds.items() if kind not in FALLBACKS]
    return max(map(len, usual or kinds.values()))


def _is_exact(header: Header, columns: Columns) -> bool:
    """Whether the header is just a wanted column's name, spelt as a title would not be."""
    return len(header.names) == 1 and (header.names[0],) in columns.match(header.names).values()


def _is_title(first: Header, later: Header, columns: Columns, lines: list[str]) -> bool:
    """Whether `first` only happens to hold a column's name, and `later` is the real header."""
    if _count_matched(later, columns) > _count_matched(first, columns):
        return True
    above = next(csv.reader([lines[later.line - 2]], delimiter=later.delimiter))
    is_apart = _count_filled(above) == 0
    is_names = all(map(_COLUMN_NAME.fullmatch, filter(None, later.names)))
    if is_names and _count_filled(later.names) > (1 if is_apart else _count_filled(first.names)):
        return True
    stands_alone = _count_filled(first.names) == 1 and bool(first.names[0].strip())
    is_wider = _count_filled(later.names) > 1 and not _is_padded(later.names)
    return stands_alone and is_wider and _has_rows(later, lines)


def _may_be_prose(header: Header, columns: Columns, lines: list[str]) -> bool:
    if list(columns.match(header.names)) in (["messages"], ["conversations"]):
        below = "".join(lines[header.last_line : header.last_line + _SAMPLE])
        return not re.search("""(role|from)["']""", below)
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
    for delimiter in _DELIMITERS:
        records = _records(lines, delimiter)
        is_regular = len(records) > 1 and len(set(map(len, records))) == 1
        if is_regular and _count_filled(records[0]) > 1 and not _is_padded(records[0]):
            return delimiter
    return None
