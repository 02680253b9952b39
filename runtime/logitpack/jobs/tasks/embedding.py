"""The job of `logitpack embed`: a vector for each row."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task

if TYPE_CHECKING:
    from logitpack.model import Model


@dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    pooling: str = "auto"
    normalize: bool = False
    prompt_name: str | None = None
    resolved: dict[str, Any] = field(default_factory=dict)  # what those three mean for the model
    image_folder: Path | None = None  # If it is set, rows hold the paths of images, from there.

    def for_model(self, model: Model) -> Task:
        if self.image_folder and not model.info["embeds_images"]:
            raise InputError("this model embeds only text; --image-column needs CLIP")
        resolved = model.embedding_settings(
            self.pooling, self.normalize, prompt_name=self.prompt_name
        )
        del resolved["width"]  # Records do not hold it, since the fingerprint covers it.
        return replace(self, resolved=resolved)

    def settings(self) -> dict[str, Any]:
        """The fingerprint does not cover sentence-transformers' files, so "embedding" does."""
        return {
            "job": "embed",
            "prompt_name": self.prompt_name,
            "pooling": self.pooling,
            "normalize": self.normalize,
            "embedding": self.resolved,
        }

    def upgraded(self, recorded: dict[str, Any], model: Model) -> tuple[dict[str, Any], bool]:
        """A record's settings in today's form, and whether its vectors are those of today.

        An earlier release recorded only how it pooled, as an object under "pooling". If it would
        not have recorded that for this task's options, the settings are left to be refused.
        """
        before, now = recorded.get("pooling"), self.resolved
        if not isinstance(before, dict):
            return recorded, True
        keys = ("mode", "normalize", "prompt", "as_chat")
        has_modules = model.info["pooling_from"] == "sentence-transformers"
        then, today = [before[key] for key in keys], [now[key] for key in keys]
        # That release followed only modules.json, and only if no pooling was chosen.
        plain = ["last" if self.pooling == "auto" else self.pooling, self.normalize, "", False]
        if then != (today if has_modules and self.pooling == "auto" else plain):
            return recorded, True
        had_eos = has_modules or not model.info["has_lm_head"]
        longest = model.max_length
        limits = {min(each["max_tokens"] or longest, longest) for each in (before, now)}
        is_same = then == today and len(limits) == 1 and (had_eos or not now["add_eos"])
        return recorded | self.settings() | {"prompt_name": None}, is_same

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        inputs: list[Any] = [request.targets[0] for request in requests]
        if self.image_folder:
            inputs = [self.image_folder / str(each) for each in inputs]
        vectors = model.embed(inputs, self.pooling, self.normalize, prompt_name=self.prompt_name)
        for index, vector in enumerate(vectors):
            on_result(index, vector)
        return list(vectors)

    def describe(self, scored: Scored, model: Model) -> Fields:
        return {"vector": scored.scores[0]}

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        return {"vector": pa.list_(pa.float32())}
