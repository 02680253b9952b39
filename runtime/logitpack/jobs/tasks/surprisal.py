"""The job of `logitpack surprisal`: a value for each word or region of each sentence."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Surprisal

_COLUMNS = ("position", "word", "surprisal", "num_tokens")


@dataclass(frozen=True, kw_only=True)
class Surprisals(Task):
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
        sentences = [request.targets[0] for request in requests]
        return model.surprisal(sentences, bow_correction=self.bow_correction)

    def describe(self, scored: Scored, model: Model) -> Fields:
        [result] = scored.scores
        return {
            "words": result.texts,
            "surprisals": result.surprisals / (math.log(2) if self.bits else 1),
            "num_tokens": result.num_tokens,
        }

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        types = {"words": pa.string(), "surprisals": pa.float64(), "num_tokens": pa.int32()}
        return {name: pa.list_(each) for name, each in types.items()}

    def csv_rows(self, result: Fields) -> Iterator[Fields]:
        """A line for each word. A row with no words keeps a line, so that no item is lost."""
        names = [self._column(name) for name in _COLUMNS]
        if not result.get("words"):
            error = {self._column("error"): result["error"]} if "error" in result else {}
            yield dict.fromkeys(names) | error
            return
        lines = zip(result["words"], result["surprisals"], result["num_tokens"], strict=True)
        for position, cells in enumerate(lines, start=1):
            yield dict(zip(names, (position, *cells), strict=True))

    def adds_csv_column(self, name: str) -> bool:
        return name in map(self._column, (*_COLUMNS, "error") if self.skip_invalid else _COLUMNS)

    def _column(self, name: str) -> str:
        return name if self.key == "surprisal" else f"{self.key}.{name}"
