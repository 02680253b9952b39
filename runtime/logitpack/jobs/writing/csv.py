"""CSV output. Its header needs the columns of every row, so it is made last, from JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from logitpack.jobs.rows import Fields
from logitpack.jobs.task import Task
from logitpack.jobs.writing.jsonl import to_json

# A spreadsheet takes these for formulas. Text that has apostrophes before one gets another too, so
# that removing one always gives the exact text back.
_FORMULA = re.compile(r"'*(?:[\t\r\n]| *[-=+@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def write_csv(target: IO[bytes], lines: IO[bytes], task: Task) -> None:
    """`lines` is read twice. The user's own columns come first."""
    own: Fields = {}
    added: Fields = {}
    for fields, cells in _rows(lines, task):
        own |= dict.fromkeys(fields)
        added |= dict.fromkeys(cells)
    names = [*own, *sorted(added, key=lambda name: name.rpartition(".")[2] == "error")]
    text = io.TextIOWrapper(target, "utf-8", "backslashreplace", newline="")
    # Text is always quoted, so that no reader splits it at a semicolon or trims its spaces.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    if names:
        writer.writerow(map(_cell, names))
    for fields, cells in _rows(lines, task):
        writer.writerow(map(_cell, map((fields | cells).get, names)))
    text.detach()  # This flushes, and leaves `target` open.


def _rows(lines: IO[bytes], task: Task) -> Iterator[tuple[Fields, Fields]]:
    lines.seek(0)
    for number, fields in enumerate(map(json.loads, lines), start=1):
        result = fields.pop(task.key)
        yield from task.csv_rows(number, fields, result)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return to_json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
