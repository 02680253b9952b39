"""The job of `logitpack score --labels`: the likeliest label after each prompt."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.arguments import numbered
from logitpack.errors import InputError
from logitpack.jobs.pairs import label_pairs_of, with_eos
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task
from logitpack.jobs.tasks.scoring import Scoring

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Choice


@dataclass(frozen=True, kw_only=True)
class Choosing(Scoring):
    """A row's targets are the labels, and the result of each is the row's one `Choice`."""

    labels: tuple[str, ...]
    join: str | None = None

    def for_model(self, model: Model) -> Task:
        if model.labels:
            raise InputError(
                "this model is a classifier, with labels of its own; leave out --labels"
            )
        return self

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        count = len(self.labels)
        labels = [with_eos(each, model.tokenizer) if self.add_eos else each for each in self.labels]

        def on_choice(row: int, choice: Choice) -> None:
            for index in range(row * count, (row + 1) * count):
                on_result(index, choice)

        with numbered(range(0, len(requests) * count, count)):
            choices = model.choose(
                [request.context for request in requests],
                labels,
                join=self.join,
                top_logprobs=self.top_logprobs,
                entropy=self.entropy,
                on_result=on_choice,
            )
        return [choice for choice in choices for _ in range(count)]

    def describe(self, scored: Scored, model: Model) -> Fields:
        request, choice = scored.request, scored.scores[0]
        pairs = label_pairs_of(request, model, self.join)
        request = replace(request, targets=tuple(text for _, text in pairs))
        best = int(choice.probabilities.argmax())
        return {
            "label": self.labels[best],
            "probabilities": dict(zip(self.labels, choice.probabilities.tolist(), strict=True)),
            "label_mass": choice.mass,
        } | self.describe_choices(Scored(request, tuple(choice.scores)), model, best)

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        return super().arrow_fields(kinds) | {
            "label": pa.string(),
            "probabilities": pa.struct(dict.fromkeys(self.labels, pa.float64())),
            "label_mass": pa.float64(),
        }
