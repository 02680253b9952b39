"""The job of `logitpack embed`: a vector for each row."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.api.pooling import Embedder
from logitpack.errors import InputError
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task

if TYPE_CHECKING:
    from logitpack.model import Model


@dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    pooling: str = "auto"
    normalize: bool = False
    resolved: dict[str, Any] = field(default_factory=dict)  # what those two mean for the model
    image_folder: Path | None = None  # If it is set, rows hold the paths of images, from there.

    def for_model(self, model: Model) -> Task:
        if self.image_folder and model._frontend.images is None:
            raise InputError("this model embeds only text; --image-column needs CLIP")
        embedder = Embedder(model._frontend, self.pooling, self.normalize)
        return replace(self, resolved=asdict(embedder.pooling))

    def settings(self) -> dict[str, Any]:
        return {"job": "embed", "pooling": self.resolved}

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        inputs: list[Any] = [request.targets[0] for request in requests]
        if self.image_folder:
            inputs = [self.image_folder / str(each) for each in inputs]
        vectors = model.embed(inputs, self.pooling, self.normalize)
        for index, vector in enumerate(vectors):
            on_result(index, vector)
        return list(vectors)

    def describe(self, scored: Scored, model: Model) -> Fields:
        return {"vector": scored.scores[0]}

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        return {"vector": pa.list_(pa.float32())}
