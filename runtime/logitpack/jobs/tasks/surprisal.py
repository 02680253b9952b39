"""The jobs that give the surprisal of each word or region."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import WORD_REMEDY, Columns, Example, Fields, Word, with_texts
from logitpack.jobs.tasks import (
    Advance,
    OnResult,
    Scored,
    Task,
)

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Source
    from logitpack.model import Model
    from logitpack.results import Surprisal

_WORD_LISTS = {"words": pa.string(), "surprisals": pa.float64(), "num_tokens": pa.int32()}
_WORD_COLUMNS = ("position", "word", "surprisal", "num_tokens")
_LONGEST_REPEATED = 200  # A longer cell is not repeated on the line of each word of its row.


@dataclass(frozen=True, kw_only=True)
class Surprisals(Task):
    """Each row gains a value for each word or region of its text."""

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
        return {name: pa.list_(each) for name, each in _WORD_LISTS.items()}

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        """A line for each word. A row with no words keeps a line, so that no item is lost."""
        words = zip(*(result.get(name, ()) for name in _WORD_LISTS), strict=True)
        lines = (
            dict(zip(_WORD_COLUMNS, (n, *word), strict=True)) for n, word in enumerate(words, 1)
        )
        start = {} if self.columns.regions else {"input_row": number}
        error = {"error": result["error"]} if "error" in result else {}
        yield own, self._named(start | next(lines, dict.fromkeys(_WORD_COLUMNS)) | error)
        if result.get("words"):
            repeated = self._repeated(own)
            yield from ((repeated, self._named(start | line)) for line in lines)

    def adds_table_column(self, name: str) -> bool:
        names = (*self._table_columns, "error") if self.skip_invalid else self._table_columns
        return name in self._named(dict.fromkeys(names))

    def clash(self, name: str) -> str:
        message = super().clash(name)
        return f"{message}, or {WORD_REMEDY}" if name == "word" else message

    @property
    def _unit(self) -> float:
        return math.log(2) if self.bits else 1

    @property
    def _table_columns(self) -> tuple[str, ...]:
        return _WORD_COLUMNS if self.columns.regions else ("input_row", *_WORD_COLUMNS)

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
        return with_texts(cast("Iterator[Word]", source.examples()), source.name)

    def run(
        self, model: Model, batch: list[Example], advance: Advance = lambda _: None
    ) -> list[Scored]:
        words = cast("list[Word]", batch)
        texts = [list(rows) for _, rows in groupby(words, lambda word: id(word.text))]
        joined: list[Example] = [replace(rows[0], targets=(list(rows[0].text),)) for rows in texts]
        results = []
        for rows, text in zip(texts, super().run(model, joined, advance), strict=True):
            for word in rows:
                fault = word.fault or text.example.fault
                results.append(Scored(replace(word, fault=fault), text.scores))
        return results

    def describe(self, scored: Scored, model: Model) -> Fields:
        [text] = scored.scores
        index = cast("Word", scored.example).index
        return {
            "surprisal": float(text.surprisals[index] / self._unit),
            "num_tokens": int(text.num_tokens[index]),
        }

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {"surprisal": pa.float64(), "num_tokens": pa.int32()}

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        yield own, self._named(dict.fromkeys(self._table_columns) | result)

    @property
    def _table_columns(self) -> tuple[str, ...]:
        return "surprisal", "num_tokens"
