"""JSON: one object a line, one array of objects, or indented objects one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from logitpack.errors import InputError
from logitpack.jobs.reading.streams import HEAD_SIZE, fault_in, numbered_lines
from logitpack.jobs.rows import MAX_ROW_SIZE, TOO_LARGE, Row

_SPACE = re.compile(r"[ \t\n]*")
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may be a literal cut in two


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


def read_json(head: str, text: IO[str]) -> Iterator[Row]:
    if re.match(r"\s*\[", head):
        return _read_array(_Scanner(text))
    if re.match(r"\s*\{[ \t]*[\r\n]", head):
        return _read_sequence(_Scanner(text))
    return _read_lines(text)


def _read_lines(text: IO[str]) -> Iterator[Row]:
    for number, line in numbered_lines(text):
        place = f"line {number}"
        if fault := fault_in(line):
            yield Row(place, {}, fault)
        elif line := line.removeprefix("\ufeff").rstrip():  # joined files keep their marks
            try:
                row = _row(place, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                row = Row(place, {}, _describe(error))
            yield row


def _read_sequence(scanner: "_Scanner") -> Iterator[Row]:
    while scanner.peek():
        yield scanner.row()


def _read_array(scanner: "_Scanner") -> Iterator[Row]:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.row()
        if not scanner.take(",") and scanner.peek() != "]":
            found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
            raise InputError(f"line {scanner.line}: expected ',' or ']', but found {found}")
    if scanner.peek():
        raise InputError(f"line {scanner.line}: more follows the array; a file holds one array")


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


class _Scanner:
    """Takes values from a stream one at a time, holding little more than one of them."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self) -> Row:
        self.peek()
        place = f"line {self.line}"
        value, end = self._decode()
        fault = fault_in(self._buffer[self._at : end])
        self._advance(end)
        return Row(place, {}, fault) if fault else _row(place, value)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (cut_short and self._read_more()):
                    raise InputError(f"line {line}: {_describe(error, column=False)}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"line {self.line}: {_describe(error)}") from None
            else:
                if isinstance(value, dict) or not (self._near_end(end) and self._read_more()):
                    return value, end

    def _near_end(self, position: int) -> bool:
        return position + _LONGEST_LITERAL > len(self._buffer)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_SIZE:
            raise InputError(f"line {self.line}: {TOO_LARGE}")
        more = self._text.read(max(HEAD_SIZE, held))  # doubling keeps a long row's cost linear
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
