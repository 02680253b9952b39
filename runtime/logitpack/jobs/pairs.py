"""Rows that hold a pair of texts, such as a query and a document, for a cross-encoder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from logitpack.errors import InputError
from logitpack.jobs.rows import Columns, Example, Layouts, Row, spelling, within_limit
from logitpack.text.cells import EMPTY, choices_in, content_in, plain_name, shorten

_QUERIES = ("query", "question")
_LISTS = ("documents", "passages")
_DOCUMENTS = ("document", "passage", *_LISTS)
_USUAL = (
    *((query, document) for query in _QUERIES for document in _DOCUMENTS),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text", "hypothesis"),
)
# A table has only text, so such a cell is a list of documents, or a damaged one.
_LIKE_A_LIST = re.compile(r"""\s*\[\s*["'].*["'][\s,]*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class PairColumns(Columns):
    """The columns of `score`. Without flags, a row that fits another kind is read as that.

    Rows are parsed before the model loads, so such a row also carries what it means to an encoder.
    """

    query: str | None = None
    documents: tuple[str, ...] = ()  # There is one column of texts or lists, or one per document.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.names_pair and (super().are_named or self.labels or self.join is not None):
            raise InputError(
                "--query-column and --document-column name the two texts of a pair; leave out the "
                "other column flags, --labels and --join"
            )

    @property
    def names_pair(self) -> bool:
        return self.query is not None or bool(self.documents)

    @property
    def are_named(self) -> bool:
        return self.names_pair or super().are_named

    def match(self, header: Iterable[str]) -> Layouts:
        names = tuple(header)
        kinds = {} if self.names_pair else super().match(names)
        if not kinds and (pairs := _pairs_in(self, names)):
            return {"pair": pairs[0]}
        return kinds

    def has_context(self, header: Iterable[str]) -> bool:
        names = tuple(header)
        return super().has_context(names) or "pair" in self.match(names)

    def lacking(self, header: Iterable[str]) -> str:
        if not self.names_pair:
            usual = super().lacking(header)
            if self.labels or self.documents_only:
                return usual
            return f"{usual}, or for a reranker --query-column and --document-column"
        wanted = (self.query or "query", *(self.documents or ["document"]))
        found = shorten(", ".join(map(repr, header)), 200) or "none"
        return (
            f"expected the columns {' and '.join(map(repr, wanted))}, but found {found}; "
            "name yours with --query-column and --document-column"
        )

    def parse(self, row: Row) -> Example:
        header = tuple(row.fields)
        if row.fault is not None or not (pairs := _pairs_in(self, header)):
            return super().parse(row)
        if self.names_pair or not super().match(header):
            return self._pair(row, pairs)
        example = super().parse(row)
        if example.kind != "text" or example.fault is not None:
            return example
        if pairs == [("text", "text_pair")]:
            return replace(example, for_encoder=self._pair(row, pairs))
        first, second = pairs[0]
        fault = (
            f"the row may be a text or a pair; pass --text-column text, or --query-column {first} "
            f"and --document-column {second}"
        )
        return replace(example, for_encoder=Example(row.place, row.fields, fault))

    def _pair(self, row: Row, pairs: list[tuple[str, ...]]) -> Example:
        try:
            if len(pairs) > 1:
                one, other = (" and ".join(map(repr, each)) for each in pairs[:2])
                raise InputError(
                    f"the pair may be {one}, or {other}; say which with --query-column and "
                    "--document-column"
                )
            if self.join is not None:
                raise InputError("the texts of a pair are not joined; leave out --join")
            header = tuple(row.fields)
            return within_limit(_interpret(row, *(spelling(name, header) for name in pairs[0])))
        except InputError as error:
            return Example(row.place, row.fields, error.reason)


@lru_cache(maxsize=64)
def _pairs_in(columns: PairColumns, header: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The columns of each pair that `header` allows, with the query's first."""
    found = set(map(plain_name, header))
    candidates: list[tuple[str, ...]] = []
    if columns.names_pair:
        queries = _QUERIES if columns.query is None else [columns.query]
        documents = [columns.documents] if columns.documents else [(n,) for n in _DOCUMENTS]
        candidates = [(query, *each) for query in queries for each in documents]
    elif not (columns.are_named or columns.labels or "choices" in found):
        candidates = list(_USUAL)
    pairs = [each for each in candidates if found >= set(map(plain_name, each))]
    if candidates and not pairs and not columns.documents and "text" in found:
        queries = _QUERIES if columns.query is None else [columns.query]
        return [(query, "text") for query in queries if plain_name(query) in found - {"text"}]
    return pairs


def _interpret(row: Row, query: str, *names: str) -> Example:
    """Several documents are the choices of their query."""
    fields, name = row.fields, names[0]
    pair = Example(row.place, fields, None, "choices", _text(fields[query], query), is_pair=True)
    if len(names) > 1:
        places = tuple(i for i, each in enumerate(names) if fields[each] not in EMPTY)
        if not places:
            raise InputError("every document is empty")
        texts = tuple(_text(fields[names[place]], names[place]) for place in places)
        return replace(pair, targets=texts, places=places)
    cell = fields[name]
    is_spelled = row.is_table and isinstance(cell, str) and _LIKE_A_LIST.fullmatch(cell)
    if isinstance(cell, list) or is_spelled or plain_name(name) in _LISTS:
        like = '["one text", "another"]'
        if plain_name(name) not in _LISTS:
            like += " (for one text that only looks like a list, use JSON Lines or Parquet)"
        listed = enumerate(choices_in(cell, name, like))
        return replace(pair, targets=tuple(_text(each, f"{name}[{n}]") for n, each in listed))
    return replace(pair, kind="continuation", targets=(_text(cell, name),))


def _text(cell: object, name: str) -> str:
    if not isinstance(cell, str | InputError):
        found = "null" if cell is None else shorten(repr(cell))
        raise InputError(f"{name!r} must hold text, not {found}")
    return str(content_in(cell, name))
