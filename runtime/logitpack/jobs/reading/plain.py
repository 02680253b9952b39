"""Plain text: one document, or one a line."""

from collections.abc import Iterator
from typing import IO

from logitpack.errors import InputError
from logitpack.jobs.reading.streams import fault_in, numbered_lines
from logitpack.jobs.rows import MAX_ROW_SIZE, TOO_LARGE, Row


def read_document(text: IO[str], column: str) -> Iterator[Row]:
    document = text.read(MAX_ROW_SIZE + 1)
    if len(document) > MAX_ROW_SIZE:
        raise InputError(f"{TOO_LARGE}; split the text, or pass --lines to score each line")
    for number, line in enumerate(document.split("\n"), start=1):
        if fault := fault_in(line):
            raise InputError(f"line {number}: {fault}")
    yield Row("line 1", {column: document})


def read_lines(text: IO[str], column: str) -> Iterator[Row]:
    for number, line in numbered_lines(text):
        if fault := fault_in(line):
            yield Row(f"line {number}", {}, fault)
        elif not line.isspace():
            yield Row(f"line {number}", {column: line.removesuffix("\n")})
