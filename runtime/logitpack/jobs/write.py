"""Writes rows as JSON Lines, makes JSON and tables from those, and replaces files safely."""

import base64
import codecs
import csv
import datetime
import json
import lzma
import math
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import Fields

_PIECE = 1 << 16  # At most this many numbers of one array are Python objects at a time.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them, but some readers split there.
# A spreadsheet takes these for formulas. Text that has apostrophes before one gets another too, so
# that removing one always gives the exact text back.
_FORMULA = re.compile(r"'*(?:[\t\r\n]| *[-=+@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class ScoredRows:
    """What the writer of a format is given: all the rows of an output, in several forms."""

    format: str
    lines: IO[bytes]  # Each is a row with its result, as JSON.
    # For each line of a table, this gives the user's own cells, and those that the line gains.
    cells: Callable[[], Iterator[tuple[Fields, Fields]]]
    header: list[str]  # A table without rows keeps the header of its input.
    result: pa.Field  # This is the name and the type of the column that the rows gain.
    # If every input has typed columns, these are their schemas, and their rows as they are stored.
    schemas: list[pa.Schema]
    batches: Callable[[], Iterator[pa.RecordBatch]]


def _jsonable(value: Any) -> Any:
    """Arrays become lists. Parquet's bytes, decimals and times, which JSON lacks, become text."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_jsonable)


def encode_row(row: Fields) -> bytes:
    return f"{to_json(row)}\n".encode(errors="backslashreplace")


def encode_in_pieces(fields: Fields, key: str, result: Fields) -> Iterator[bytes]:
    """A row with its result. As JSON, a number takes many times its own memory."""
    if _count_numbers(result) <= _PIECE:
        yield encode_row(fields | {key: result})
        return
    start = to_json(fields | {key: None}).removesuffix("null}")
    for piece in chain([start], _pieces(result), ["}\n"]):
        yield piece.encode(errors="backslashreplace")


def _count_numbers(value: Any) -> int:
    """The total size of the arrays in a result."""
    if isinstance(value, dict | list):
        return sum(map(_count_numbers, value.values() if isinstance(value, dict) else value))
    return value.size if isinstance(value, np.ndarray) else 0


def _pieces(value: Any) -> Iterator[str]:
    """What `to_json` would give for a result, a part at a time."""
    if isinstance(value, dict):
        for index, (key, each) in enumerate(value.items()):
            yield ", " if index else "{"
            yield f"{to_json(key)}: "
            yield from _pieces(each)
        yield "}"
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for index, each in enumerate(value):
            yield ", " if index else "["
            yield from _pieces(each)
        yield "]"
    elif isinstance(value, np.ndarray):
        step = max(_PIECE // math.prod(value.shape[1:]), 1)
        yield "["
        for start in range(0, len(value), step):
            yield (", " if start else "") + to_json(value[start : start + step].tolist())[1:-1]
        yield "]"
    else:
        yield to_json(value)


def to_json(value: Any) -> str:
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        text = _ENCODER.encode(_finite(value))
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray):
        return _finite(value.tolist())
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json_lines(target: IO[bytes], rows: ScoredRows) -> None:
    shutil.copyfileobj(rows.lines, target)


def write_json(target: IO[bytes], rows: ScoredRows) -> None:
    target.write(b"[")
    for index, line in enumerate(rows.lines):
        target.write((b",\n" if index else b"\n") + line.removesuffix(b"\n"))
    target.write(b"\n]\n")


def _table(rows: ScoredRows) -> Iterator[list[Any]]:
    """The header, and then the cells of each line. The column of errors comes last."""
    own: Fields = {}
    added: Fields = {}
    for fields, cells in rows.cells():
        own |= dict.fromkeys(fields)
        added |= dict.fromkeys(cells)
    names = [*own, *sorted(added, key=lambda name: name.rpartition(".")[2] == "error")]
    if names := names or rows.header:
        yield names
    for fields, cells in rows.cells():
        values = map((fields | cells).get, names)
        yield [to_json(each) if isinstance(each, list | dict) else each for each in values]


def write_csv(target: IO[bytes], rows: ScoredRows) -> None:
    text = codecs.getwriter("utf-8")(target, "backslashreplace")
    delimiter = "\t" if rows.format == "tsv" else ","
    # Text is always quoted, so that no reader splits it at a semicolon or trims its spaces.
    writer = csv.writer(
        text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    for cells in _table(rows):
        writer.writerow(f"'{c}" if isinstance(c, str) and needs_guard(c) else c for c in cells)


def needs_guard(text: str) -> bool:
    """Whether a cell needs an apostrophe in front, so that no spreadsheet runs it as a formula."""
    return bool(_FORMULA.match(text)) and not _NEGATIVE_NUMBER.fullmatch(text)


def write_workbook(target: IO[bytes], rows: ScoredRows) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    book = xlsxwriter.Workbook(target, options | {"use_zip64": True})
    # The same rows must give the same bytes at any time.
    book.set_properties({"created": datetime.datetime(2000, 1, 1)})
    sheet = book.add_worksheet()
    for row, cells in enumerate(_table(rows)):
        for column, cell in enumerate(cells):
            # A workbook's numbers are floats, and `write` would take some texts for formulas.
            if isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= 10**15):
                cell = str(cell).encode(errors="backslashreplace").decode()
                status = sheet.write_string(row, column, cell)
            else:
                status = sheet.write(row, column, cell)
            if status != 0:
                raise InputError(
                    f"row {row + 1:,}, column {column + 1:,} does not fit in a workbook, which "
                    "holds 1,048,576 rows of 16,384 cells of 32,767 characters; use another format"
                )
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def compressing(file: IO[bytes], compression: str | None) -> Any:
    if compression == "xz":
        return lzma.open(file, "wb")
    return pa.output_stream(file, compression=compression) if compression else file


def check_target(path: Path, inputs: set[tuple[int, int]], remedy: str | None) -> None:
    """`inputs` holds each input's device and inode. Without a `remedy`, the file may exist."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; name an ordinary file")
    for folder in (path.parent, Path(os.path.realpath(path)).parent):
        if not os.access(folder, os.W_OK):
            reason = "is not writable" if folder.is_dir() else "does not exist"
            raise InputError(f"cannot write {path}: the folder {folder} {reason}")
    if path.exists() and (path.stat().st_dev, path.stat().st_ino) in inputs:
        raise InputError(f"{path} is the input; name another file for the output")
    if path.exists() and remedy:
        raise InputError(f"{path} already exists; {remedy}")


def create(path: Path, like: Path, mode: int) -> bool:
    """Make an empty file with the permissions of `like`, or if there is none, at most `mode`.

    It returns False if the file could not be given the owner of `like`, and so is private.
    """
    path.unlink(missing_ok=True)
    path.touch(0o600 if like.exists() else mode, exist_ok=False)
    with suppress(FileNotFoundError):
        status = like.stat()
        try:
            os.chown(path, status.st_uid, status.st_gid)
            shutil.copystat(like, path)  # This copies access control lists too.
        except PermissionError:
            return False
        path.chmod(stat.S_IMODE(status.st_mode) | 0o600)
    return True


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` once it is whole. Links and permissions are kept."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.draft")
    try:
        has_owner = create(draft, path, mode)
        with draft.open("wb") as file:
            yield file
        # A rename would part a file from its other names, or give it another owner.
        in_place = path.exists() and (path.stat().st_nlink > 1 or not has_owner)
        with (shutil.copyfile(draft, path) if in_place else draft).open("ab") as file:
            os.fsync(file.fileno())
        if not in_place:
            with suppress(FileNotFoundError, PermissionError):
                shutil.copymode(path, draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
