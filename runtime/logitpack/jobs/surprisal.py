"""The job of `logitpack surprisal`: a value for each word or region of each text."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import MAX_ROW_SIZE, Columns, Example, Fields, Layouts, Row
from logitpack.jobs.tasks import Advance, OnResult, Scored, Task
from logitpack.text.cells import content_in, shorten

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Source
    from logitpack.model import Model
    from logitpack.results import Surprisal

_LISTS = {"words": pa.string(), "surprisals": pa.float64(), "num_tokens": pa.int32()}
_COLUMNS = ("position", "word", "surprisal", "num_tokens")
_LONGEST_REPEATED = 200  # characters in a cell that each line of its row repeats
_WORD_REMEDY = "if each row is a word, pass --word-column, and --group-columns for several texts"

Group = tuple[str, ...]  # a row's cells in the group columns


@dataclass(frozen=True, slots=True)
class Word(Example):
    """A row that holds its whole text, so that its value does not depend on its batch."""

    group: Group | None = None  # None if the row is too damaged to tell
    text: tuple[str, ...] = ()  # The rows of a text share this tuple of its words.
    index: int = 0  # of this row's word in `text`

    @property
    def ends_text(self) -> bool:
        return self.index + 1 >= len(self.text)


class SentenceColumns(Columns):
    """Columns of texts or regions. A table of words is recognised, in order to name its flag."""

    def match(self, header: Iterable[str]) -> Layouts:
        names = tuple(header)
        words = {} if self.are_named else Columns(regions=("word",)).match(names)
        return super().match(names) or words

    def lacking(self, header: Iterable[str]) -> str:
        return f"{super().lacking(header)} or --region-columns; {_WORD_REMEDY}"

    def parse(self, row: Row) -> Example:
        if not self.are_named and "regions" in self.match(row.fields):
            raise InputError(f"{row.place}: {self.lacking(row.fields)}")
        return super().parse(row)


class WordColumns(Columns):
    """`regions` names the column of words, and then the group columns."""

    def lacking(self, header: Iterable[str]) -> str:
        wanted, found = (", ".join(map(repr, names)) for names in (self.regions, header))
        return (
            f"expected the columns {wanted}, but found {shorten(found, 200) or 'none'}; "
            "name yours with --word-column and --group-columns"
        )

    def parse(self, row: Row) -> Word:
        group: Group | None = None if self.regions[1:] else ()
        if row.fault is not None:
            return Word(row.place, row.fields, row.fault, group=group)
        try:
            name, *group_names = self.find(tuple(row.fields))["regions"]
            group = _group([row.fields[each] for each in group_names])
            word = _word(row.fields[name], name)
        except InputError as error:
            return Word(row.place, row.fields, error.reason, group=group)
        return Word(row.place, row.fields, kind="regions", targets=(word,), group=group)


def _group(cells: list[Any]) -> Group:
    """Tools differ in how they write a number, so 1, 1.0 and "1" are the same group."""
    cells = [int(each) if isinstance(each, float) and each.is_integer() else each for each in cells]
    group = tuple("" if each is None else str(each).strip() for each in cells)
    if group and not any(group):
        raise InputError("the cells of --group-columns are empty; fill them in on every row")
    return group


def _word(cell: Any, name: str) -> str:
    if type(cell) is int:
        return str(cell)
    if cell is None:
        raise InputError(
            f'{name!r} is null; write "" if there is no word, or restore the word if a tool took '
            'one such as "null" or "NA" for a missing value'
        )
    if not isinstance(cell, str | InputError):
        raise InputError(
            f"{name!r} holds {shorten(repr(cell))}, which does not say how the word was spelled; "
            "write it as text"
        )
    word = str(content_in(cell, name))
    if "\n" in word.strip():
        raise InputError(
            f"{name!r} holds several lines; give each word a row, or pass --no-quotes if quotes "
            "in this file are text"
        )
    return word


def _with_texts(words: Iterable[Word], source_name: str) -> Iterator[Word]:
    """Each row in order, with its text or else a fault. Memory holds one text, and group names."""
    last_places: dict[Group, str] = {}
    group: Group | None = None
    gap: Word | None = None  # the bad row that the current text may lack
    follows_damage = False
    for key, rows in groupby(words, lambda word: word.group):
        if key is None:
            # These rows may belong to the text before them, or start the next one.
            for word in rows:
                gap = word
                yield word
            follows_damage = True
            continue
        if key != group and not follows_damage:
            gap = None
        text, size = list[Word](), 0
        for word in rows:
            if key != group and key in last_places:
                raise InputError(
                    f"{source_name}: {word.place}: the group {', '.join(map(repr, key))} already "
                    f"ended at {last_places[key]}; sort the rows by text and by word, or if this "
                    "is another text, add a column that tells them apart to --group-columns"
                )
            group, last_places[key] = key, word.place
            size += sum(map(len, word.targets)) + 1
            word = _checked(word, gap, size)
            if word.fault is None:
                text.append(word)
                continue
            yield from _as_text(text)
            yield word
            text, gap = [], gap or word
        yield from _as_text(text)
        follows_damage = False


def _checked(word: Word, gap: Word | None, size: int) -> Word:
    if word.fault is not None:
        return word
    if gap is not None:
        fault = f"{gap.place} was skipped, and this word's context may need it; mend that row"
    elif size > MAX_ROW_SIZE:
        fault = f"the text is over {MAX_ROW_SIZE:,} characters; split it with --group-columns"
    else:
        return word
    return replace(word, fault=fault, targets=())


def _as_text(words: list[Word]) -> Iterator[Word]:
    text = tuple(str(word.targets[0]) for word in words)
    return (replace(word, text=text, index=index) for index, word in enumerate(words))


@dataclass(frozen=True, kw_only=True)
class Surprisals(Task):
    columns: Columns
    key: str = "surprisal"
    bits: bool = False
    bow_correction: bool = False
    batch_size = 200_000  # Progress shows only between batches, and sentences share little.

    def settings(self) -> dict[str, Any]:
        return {"job": "surprisal", "bits": self.bits, "bow_correction": self.bow_correction}

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Surprisal]:
        for index, example in enumerate(examples):
            if example.kind != "regions" and not isinstance(example.targets[0], str):
                raise InputError("ids and chats have no words to measure; give text", index)
        sentences: list[Any] = [example.targets[0] for example in examples]
        return model.surprisal(sentences, bow_correction=self.bow_correction)

    def describe(self, scored: Scored, model: Model) -> Fields:
        [result] = scored.scores
        return {
            "words": result.texts,
            "surprisals": result.surprisals / self._unit,
            "num_tokens": result.num_tokens,
        }

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {name: pa.list_(each) for name, each in _LISTS.items()}

    def csv_rows(self, number: int, own: Fields, result: Fields) -> Iterator[tuple[Fields, Fields]]:
        """A line for each word. A row with no words keeps a line, so that no item is lost."""
        words = zip(*(result.get(name, ()) for name in _LISTS), strict=True)
        lines = (dict(zip(_COLUMNS, (n, *word), strict=True)) for n, word in enumerate(words, 1))
        start = {} if self.columns.regions else {"input_row": number}
        error = {"error": result["error"]} if "error" in result else {}
        yield own, self._named(start | next(lines, dict.fromkeys(_COLUMNS)) | error)
        if result.get("words"):
            repeated = self._repeated(own)
            yield from ((repeated, self._named(start | line)) for line in lines)

    def adds_csv_column(self, name: str) -> bool:
        names = (*self._csv_columns, "error") if self.skip_invalid else self._csv_columns
        return name in self._named(dict.fromkeys(names))

    def clash(self, name: str) -> str:
        return (
            f"{super().clash(name)}, or {_WORD_REMEDY}" if name == "word" else super().clash(name)
        )

    @property
    def _unit(self) -> float:
        return math.log(2) if self.bits else 1

    @property
    def _csv_columns(self) -> tuple[str, ...]:
        return _COLUMNS if self.columns.regions else ("input_row", *_COLUMNS)

    def _repeated(self, own: Fields) -> Fields:
        """The cells for a row's later lines. With its texts, the file would grow quadratically."""
        if self.columns.regions:
            return own
        [text] = self.columns.find(tuple(own)).get("text", [""])
        return {
            name: cell
            for name, cell in own.items()
            if name != text and len(str(cell)) <= _LONGEST_REPEATED
        }

    def _named(self, cells: Fields) -> Fields:
        prefix = "" if self.key == "surprisal" else f"{self.key}."
        return {prefix + name: cell for name, cell in cells.items()}


@dataclass(frozen=True, kw_only=True)
class WordSurprisals(Surprisals):
    """Each row is a word, and the words of a group are scored as the regions of one text."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"job": "surprisal --word-column"}

    def examples(self, source: Source) -> Iterator[Example]:
        return _with_texts(cast("Iterator[Word]", source.examples()), source.name)

    def run(
        self, model: Model, batch: list[Example], advance: Advance = lambda _: None
    ) -> list[Scored]:
        words = cast("list[Word]", batch)
        texts = [list(rows) for _, rows in groupby(words, lambda word: id(word.text))]
        wholes: list[Example] = [replace(rows[0], targets=(list(rows[0].text),)) for rows in texts]
        results = []
        for rows, whole in zip(texts, super().run(model, wholes, advance), strict=True):
            for word in rows:
                fault = word.fault or whole.example.fault
                results.append(Scored(replace(word, fault=fault), whole.scores))
        return results

    def describe(self, scored: Scored, model: Model) -> Fields:
        [text], index = scored.scores, cast("Word", scored.example).index
        return {
            "surprisal": float(text.surprisals[index] / self._unit),
            "num_tokens": int(text.num_tokens[index]),
        }

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {"surprisal": pa.float64(), "num_tokens": pa.int32()}

    def csv_rows(self, number: int, own: Fields, result: Fields) -> Iterator[tuple[Fields, Fields]]:
        yield own, self._named(dict.fromkeys(self._csv_columns) | result)

    @property
    def _csv_columns(self) -> tuple[str, ...]:
        return "surprisal", "num_tokens"
