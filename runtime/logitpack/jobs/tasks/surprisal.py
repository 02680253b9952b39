"""The job of `logitpack surprisal`: a value for each word or region of each sentence."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import Columns, Fields, Kind, Request
from logitpack.jobs.task import Advance, OnResult, Scored, Task
from logitpack.jobs.words import WORD_REMEDY, Word, with_texts

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source
    from logitpack.model import Model
    from logitpack.results import Surprisal

_LISTS = {"words": pa.string(), "surprisals": pa.float64(), "num_tokens": pa.int32()}
_COLUMNS = ("position", "word", "surprisal", "num_tokens")
_LONGEST_REPEATED = 200  # characters in a cell that each line of its row repeats


@dataclass(frozen=True, kw_only=True)
class Surprisals(Task):
    columns: Columns
    key: str = "surprisal"
    bits: bool = False
    bow_correction: bool = False
    batch_size = 200_000  # Progress shows only between batches, and sentences share little.

    def settings(self) -> dict[str, Any]:
        return {"job": "surprisal", "bits": self.bits, "bow_correction": self.bow_correction}

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Surprisal]:
        for index, request in enumerate(requests):
            if request.kind != "regions" and not isinstance(request.targets[0], str):
                raise InputError("ids and chats have no words to measure; give text", index)
        sentences: list[Any] = [request.targets[0] for request in requests]
        return model.surprisal(sentences, bow_correction=self.bow_correction)

    def describe(self, scored: Scored, model: Model) -> Fields:
        [result] = scored.scores
        return {
            "words": result.texts,
            "surprisals": result.surprisals / self._unit,
            "num_tokens": result.num_tokens,
        }

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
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
        return f"{super().clash(name)}, or {WORD_REMEDY}" if name == "word" else super().clash(name)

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

    def requests(self, source: Source) -> Iterator[Request]:
        return with_texts(cast("Iterator[Word]", source.requests()), source.name)

    def batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """A batch ends only where a text does, so that no text is computed twice."""
        batch: list[Request] = []
        size = 0
        for word in cast("Iterable[Word]", requests):
            batch.append(word)
            size += word.size
            is_full = len(batch) >= self.batch_rows or size >= self.batch_size
            if is_full and word.index + 1 >= len(word.text):
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def run(
        self, model: Model, batch: list[Request], advance: Advance = lambda _: None
    ) -> list[Scored]:
        words = cast("list[Word]", batch)
        texts = [list(rows) for _, rows in groupby(words, lambda word: id(word.text))]
        wholes: list[Request] = [replace(rows[0], targets=(list(rows[0].text),)) for rows in texts]
        results = []
        for rows, whole in zip(texts, super().run(model, wholes, advance), strict=True):
            for word in rows:
                fault = word.fault or whole.request.fault
                results.append(Scored(replace(word, fault=fault), whole.scores))
        return results

    def describe(self, scored: Scored, model: Model) -> Fields:
        [text], index = scored.scores, cast("Word", scored.request).index
        return {
            "surprisal": float(text.surprisals[index] / self._unit),
            "num_tokens": int(text.num_tokens[index]),
        }

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        return {"surprisal": pa.float64(), "num_tokens": pa.int32()}

    def csv_rows(self, number: int, own: Fields, result: Fields) -> Iterator[tuple[Fields, Fields]]:
        yield own, self._named(dict.fromkeys(self._csv_columns) | result)

    @property
    def _csv_columns(self) -> tuple[str, ...]:
        return "surprisal", "num_tokens"
