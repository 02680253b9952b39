"""The job of `logitpack compare`: each row as two models predict it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import logitpack
from logitpack.api.choosing import label_logprobs
from logitpack.jobs.pairs import label_pairs_of, pairs_of
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task
from logitpack.jobs.tasks.scoring import best_choice, without_warnings_of_rows
from logitpack.jobs.writing.record import model_settings

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Comparison

CONTEXT_TOKENS = 24  # how much of a token's context is kept, to show it in
_IDS = ("token_ids", "base_top_ids", "other_top_ids")
_VALUES = ("token_kl", "base_logprobs", "other_logprobs")


@dataclass(frozen=True, kw_only=True)
class Comparing(Task):
    """The job's model is the base. `other` is None until the rows have been checked."""

    key: str = "comparison"
    other: Model | None = None
    labels: tuple[str, ...] = ()
    join: str | None = None  # for the labels
    batch_size = 50_000  # Progress shows only between batches, and whole distributions are slow.

    def settings(self) -> dict[str, Any]:
        assert self.other is not None
        other = {f"other_{name}": value for name, value in model_settings(self.other).items()}
        return {"job": "compare"} | other

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Comparison]:
        assert self.other is not None
        inputs: list[Any] = []
        for request in requests:
            if self.labels:
                inputs += label_pairs_of(request, model, self.join)
            else:
                inputs += request.targets if request.is_document else pairs_of(request, model)
        with without_warnings_of_rows():
            return logitpack.compare(model, self.other, inputs)

    def describe(self, scored: Scored, model: Model) -> Fields:
        texts = [
            {"context_ids": each.context_ids[-CONTEXT_TOKENS:]}
            | {name: getattr(each, name) for name in (*_IDS, *_VALUES)}
            for each in scored.scores
        ]
        base, other, kl = (
            [float(text[name].sum(dtype=np.float64)) for text in texts]
            for name in ("base_logprobs", "other_logprobs", "token_kl")
        )
        count = sum(len(each.token_ids) for each in scored.scores)
        same = sum(int(each.same_top.sum()) for each in scored.scores)
        fields: Fields = {
            "num_tokens": count,
            "mean_kl": sum(kl) / count if count else None,
            "same_top": same / count if count else None,
            "base_logprob": sum(base),
            "other_logprob": sum(other),
        }
        if scored.request.kind in ("choices", "preference"):
            places = scored.request.places or range(len(texts))
            if self.labels:
                ids = [text["token_ids"] for text in texts]
                base, other = (
                    label_logprobs(ids, [text[name] for text in texts]).tolist()
                    for name in ("base_logprobs", "other_logprobs")
                )
            before, after = places[best_choice(base)], places[best_choice(other)]
            fields |= {"base_best": before, "other_best": after, "flipped": before != after}
        return fields | {"texts": texts}

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        text = dict.fromkeys(("context_ids", *_IDS), pa.list_(pa.int32()))
        text |= dict.fromkeys(_VALUES, pa.list_(pa.float32()))
        return {
            "num_tokens": pa.int64(),
            **dict.fromkeys(("mean_kl", "same_top", "base_logprob", "other_logprob"), pa.float64()),
            **dict.fromkeys(("base_best", "other_best"), pa.int64()),
            "flipped": pa.bool_(),
            "texts": pa.list_(pa.struct(text)),
        }

    def csv_rows(self, number: int, own: Fields, result: Fields) -> Iterator[tuple[Fields, Fields]]:
        figures = {name: each for name, each in result.items() if name != "texts"}
        return super().csv_rows(number, own, figures)
