"""A row of a file, and what it asks of the model."""

import ast
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from logitpack.errors import InputError

MAX_ROW_SIZE = 10_000_000  # characters
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"

# Choices beside one of these columns are more likely to lack a flag than to lack a context.
_LIKELY_CONTEXTS = frozenset({"question", "prompt", "query", "input", "ctx", "instruction"})

Fields = dict[str, Any]
Content = str | list[int]  # text, or token ids
Kind = Literal["continuation", "choices", "text"]  # named for the column that is scored


@dataclass(frozen=True, slots=True)
class Row:
    """What a reader found at one place in a file."""

    place: str  # "line 7", or "row 7" where there are no lines
    fields: Fields
    fault: str | None = None  # why it could not be read


@dataclass(frozen=True, slots=True)
class Request:
    """A row and the texts that it wants scored. A row with a fault has none."""

    place: str
    fields: Fields
    fault: str | None = None
    kind: Kind = "text"
    context: Content = ""
    targets: tuple[Content, ...] = ()
    places: tuple[int, ...] = ()  # with a column per choice, the index of each target's column

    @property
    def complaint(self) -> str:
        return f"{self.place}: {self.fault}"

    @property
    def size(self) -> int:
        """About how many characters it holds, with the context counted once per target."""
        return len(repr(self.fields)) + len(self.context) * max(len(self.targets) - 1, 0)


@dataclass(frozen=True)
class Columns:
    """The column names that the user gave. Each defaults to the name of its field here."""

    context: str | None = None
    continuation: str | None = None
    choices: tuple[str, ...] = ()  # one column of lists, or one column per choice
    text: str | None = None

    def __post_init__(self) -> None:
        named = (self.continuation, self.choices or None, self.text)
        if sum(name is not None for name in named) > 1 or None not in (self.context, self.text):
            raise InputError(
                "name the columns for one kind of row: a context and a continuation, "
                "a context and choices, or a text"
            )

    @property
    def wanted(self) -> dict[Kind, tuple[str, ...]]:
        """The columns of each kind of row that may occur, the context first."""
        context = self.context or "context"
        kinds: dict[Kind, tuple[str, ...]] = {
            "continuation": (context, self.continuation or "continuation"),
            "choices": (context, *(self.choices or ["choices"])),
            "text": (self.text or "text",),
        }
        if self.context is not None:
            del kinds["text"]
        return {kind: names for kind, names in kinds.items() if getattr(self, kind)} or kinds

    def match(self, header: Iterable[str]) -> dict[Kind, tuple[str, ...]]:
        """The kinds of row for which `header` has all the columns."""
        found = set(map(_plain, header))
        wanted = self.wanted
        kinds = {kind: names for kind, names in wanted.items() if found >= set(map(_plain, names))}
        if kinds or self.context is not None or "choices" not in wanted:
            return kinds
        choices = wanted["choices"][1:]  # they need no context
        if found >= set(map(_plain, choices)) and (self.choices or not found & _LIKELY_CONTEXTS):
            return {"choices": choices}
        return {}

    def has_context(self, header: Iterable[str]) -> bool:
        return _plain(self.context or "context") in map(_plain, header)

    def lacking(self, header: Iterable[str]) -> str:
        """Say that `header` does not fit, and what to do."""
        wanted = ", or ".join(" and ".join(map(repr, names)) for names in self.wanted.values())
        found = _shorten(", ".join(map(repr, header)), 200) or "none"
        return (
            f"expected the columns {wanted}, but found {found}; name yours with "
            "--context-column, --continuation-column, --choices-column or --text-column"
        )

    def find(self, header: tuple[str, ...]) -> dict[Kind, tuple[str, ...]]:
        """The kinds of row that `header` allows, with their columns as it spells them."""
        return _find(self, header)

    def request(self, row: Row) -> Request:
        if row.fault is not None:
            return Request(row.place, row.fields, row.fault)
        try:
            request = self._interpret(row)
        except InputError as error:
            return Request(row.place, row.fields, error.reason)
        return request if request.size <= MAX_ROW_SIZE else Request(row.place, {}, TOO_LARGE)

    def _interpret(self, row: Row) -> Request:
        fields = row.fields
        kinds = self.find(tuple(fields))
        kind = _choose_kind(kinds, fields)
        if kind == "choices":
            return self._interpret_choices(row, kinds[kind])
        first, last = kinds[kind][0], kinds[kind][-1]
        content = _content(fields[first], first)
        if kind == "text":
            if self.text is None and _context_is_filled(fields):
                raise InputError(
                    f"the row has a context and {first!r}; pass --continuation-column {first} to "
                    f"score that after the context, or --text-column {first} to score it alone"
                )
            return Request(row.place, fields, targets=(content,))
        if not (target := _content(fields[last], last)):
            raise InputError(f"{last!r} is empty")
        return Request(row.place, fields, kind=kind, context=content, targets=(target,))

    def _interpret_choices(self, row: Row, names: tuple[str, ...]) -> Request:
        fields = row.fields
        context: Content = ""
        if len(names) > max(len(self.choices), 1):
            context, names = _content(fields[names[0]], names[0]), names[1:]
        places: tuple[int, ...] = ()
        if len(names) == 1:
            targets = _choices(fields[names[0]], names[0])
        else:
            places = tuple(i for i, name in enumerate(names) if fields[name] not in (None, "", []))
            targets = tuple(_content(fields[names[i]], names[i]) for i in places)
        if not targets or not all(targets):
            raise InputError("a choice is empty" if targets else "every choice is empty")
        return Request(row.place, fields, None, "choices", context, targets, places)


def _plain(name: str) -> str:
    """A column's name, without regard to case, padding or line breaks."""
    return " ".join(name.split()).casefold()


def _shorten(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


@lru_cache(maxsize=64)
def _find(columns: Columns, header: tuple[str, ...]) -> dict[Kind, tuple[str, ...]]:
    if not (kinds := columns.match(header)):
        raise InputError(columns.lacking(header))
    return {kind: tuple(_spelling(name, header) for name in kinds[kind]) for kind in kinds}


def _spelling(name: str, header: tuple[str, ...]) -> str:
    matches = [name] if name in header else [own for own in header if _plain(own) == _plain(name)]
    if len(matches) > 1:
        raise InputError(f"{matches[0]!r} and {matches[1]!r} could both be {name!r}; rename one")
    return matches[0]


def _context_is_filled(fields: Fields) -> bool:
    return any(value and _plain(name) == "context" for name, value in fields.items())


def _choose_kind(kinds: dict[Kind, tuple[str, ...]], fields: Fields) -> Kind:
    """In a table of mixed rows, the columns that a row does not use are null or empty."""
    filled = [kind for kind, names in kinds.items() if fields[names[-1]] not in (None, "")]
    if len(filled) > 1:
        one, other = filled[:2]
        raise InputError(
            f"the row has both {kinds[one][-1]!r} and {kinds[other][-1]!r}; "
            f"say which to score with --{one}-column or --{other}-column"
        )
    if filled:
        return filled[0]
    return "text" if "text" in kinds and not _context_is_filled(fields) else next(iter(kinds))


def _content(value: Any, name: str) -> Content:
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    if not isinstance(value, str):
        found = "null" if value is None else _shorten(repr(value))
        raise InputError(f"{name!r} must hold text or a list of token ids, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name!r} holds half a character, {value[error.start]!a}") from None
    return value


def _choices(value: Any, name: str) -> tuple[Content, ...]:
    choices = _list_in_cell(value) if isinstance(value, str) else value
    if not isinstance(choices, list) or not choices:
        raise InputError(
            f'{name!r} must hold a list such as [" yes", " no"], not {_shorten(repr(value))}'
        )
    return tuple(_content(choice, f"{name}[{index}]") for index, choice in enumerate(choices))


def _list_in_cell(cell: str) -> Any:
    """A list as JSON spells it, or as Python does (pandas writes those)."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    # Python would read NumPy's ['a' 'b'] as the single choice 'ab'.
    return value if repr(value).replace(" ", "") == cell.replace(" ", "") else None
