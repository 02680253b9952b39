"""The job of `logitpack score` with a classifier: the logits of each text, chat or reply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.arguments import each_request
from logitpack.errors import InputError
from logitpack.jobs.pairs import pairs_of
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task
from logitpack.text.chat import Chat
from logitpack.text.preferences import Preference

if TYPE_CHECKING:
    from logitpack.model import Model


@dataclass(frozen=True, kw_only=True)
class Classifying(Task):
    add_eos: bool | None = None

    def settings(self) -> dict[str, Any]:
        eos = {"add_eos": self.add_eos is True, "no_add_eos": self.add_eos is False}
        return {"job": "classify"} | eos

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        items = []
        for request in requests:
            # The template ends a reply that follows a chat.
            add_eos = False if isinstance(request.context, Chat) else self.add_eos
            items += pairs_of(request, model, add_eos)
        logits = model.classify(each_request(_joined, items))
        for index, row in enumerate(logits):
            on_result(index, row)
        return list(logits)

    def describe(self, scored: Scored, model: Model) -> Fields:
        labels, request = model.labels or [], scored.request
        is_reward = len(labels) == 1
        each = [
            {"reward": row.item()} if is_reward else {"label": labels[row.argmax()], "logits": row}
            for row in scored.scores
        ]
        if request.kind == "preference":
            margin = {"margin": each[0]["reward"] - each[1]["reward"]} if is_reward else {}
            return {"chosen": each[0], "rejected": each[1]} | margin
        if request.kind != "choices":
            return each[0]
        # An empty choice keeps its place, so that an index always names the same column.
        by_place = dict(zip(request.places or range(len(each)), each, strict=True))
        best = {"best": max(by_place, key=lambda n: by_place[n]["reward"])} if is_reward else {}
        return best | {"choices": [by_place.get(place) for place in range(max(by_place) + 1)]}

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        one = {"reward": pa.float64(), "label": pa.string(), "logits": pa.list_(pa.float32())}
        fields = one | {"best": pa.int64(), "choices": pa.list_(pa.struct(one))}
        if "preference" in kinds:
            fields |= {"chosen": pa.struct(one), "rejected": pa.struct(one), "margin": pa.float64()}
        return fields


def _joined(item: Any) -> Any:
    """A classifier reads a prompt and its reply as one text or one chat."""
    if isinstance(item, Preference):
        return item
    context, target = item
    if not context:
        return target
    if isinstance(context, Chat) and isinstance(target, str):
        target = Chat([{"role": "assistant", "content": target}])
    if type(context) is not type(target):
        raise InputError("give a classifier both parts as text, as messages or as ids")
    return context + target
