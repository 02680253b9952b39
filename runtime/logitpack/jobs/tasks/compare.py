"""The job that compares two models."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import logitpack
from logitpack.jobs.rows import Example, Fields
from logitpack.jobs.tasks import (
    OnResult,
    Scored,
    Task,
    label_pairs_of,
    pairs_of,
)

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Comparison

CONTEXT_TOKENS = 24  # A comparison keeps this much of a token's context, to show it in.
_IDS = ("token_ids", "base_top_ids", "other_top_ids")
_VALUES = ("token_kl", "base_logprobs", "other_logprobs")


@dataclass(frozen=True, kw_only=True)
class Comparing(Task):
    """The job's first model is the base."""

    key: str = "comparison"
    other: Model | None = None
    labels: tuple[str, ...] = ()
    join: str | None = None  # It goes before each label.
    batch_size = 50_000  # Progress shows only between batches, and whole distributions are slow.
    has_totals = True

    def for_model(self, model: Model, *others: Model) -> Task:
        return replace(self, other=others[0])

    def settings(self) -> dict[str, Any]:
        return {"job": "compare"}

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Comparison]:
        assert self.other is not None
        inputs: list[Any] = []
        for example in examples:
            if self.labels:
                inputs += label_pairs_of(example, model, self.join)
            else:
                inputs += example.targets if example.is_document else pairs_of(example, model)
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
        if scored.example.kind in ("choices", "preference"):
            places = scored.example.places or range(len(texts))
            if self.labels:
                from logitpack.api.choose import label_logprobs  # This imports torch.

                ids = [text["token_ids"] for text in texts]
                base, other = (
                    label_logprobs(ids, [text[name] for text in texts]).tolist()
                    for name in ("base_logprobs", "other_logprobs")
                )
            before, after = places[int(np.argmax(base))], places[int(np.argmax(other))]
            fields |= {"base_best": before, "other_best": after, "flipped": before != after}
        return fields | {"texts": texts}

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        text = dict.fromkeys(("context_ids", *_IDS), pa.list_(pa.int32()))
        text |= dict.fromkeys(_VALUES, pa.list_(pa.float32()))
        return {
            "num_tokens": pa.int64(),
            **dict.fromkeys(("mean_kl", "same_top", "base_logprob", "other_logprob"), pa.float64()),
            **dict.fromkeys(("base_best", "other_best"), pa.int64()),
            "flipped": pa.bool_(),
            "texts": pa.list_(pa.struct(text)),
        }

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        figures = {name: each for name, each in result.items() if name != "texts"}
        return super().table_lines(number, own, figures)
