"""The jobs that give one row for each input: a classifier's scores, or a vector."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pyarrow as pa

from logitpack.arguments import each_request, numbered
from logitpack.arrays import Floats
from logitpack.errors import InputError
from logitpack.jobs.rows import Example, Fields
from logitpack.jobs.tasks import (
    OnResult,
    Scored,
    Task,
    by_column,
    eos_settings,
    pairs_of,
    with_parts,
)
from logitpack.text.chat import Chat
from logitpack.text.inputs import truncation_side_of
from logitpack.text.pairs import Preference

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Source
    from logitpack.model import Model


class _Pooled(NamedTuple):
    values: Floats  # It is a vector, or a number for each label.
    is_cut: bool


@dataclass(frozen=True, kw_only=True)
class _Pooling(Task):
    """A job in which the model reads each input whole, so that a long one is refused or cut."""

    truncate: bool = False
    is_encoder: bool = False

    def _cut_settings(self) -> dict[str, bool]:
        """An encoder's rows always say whether they were cut, so its job may gain the flag."""
        return {"truncate": self.truncate and not self.is_encoder}

    def _pooled(
        self,
        model: Model,
        task: Literal["embed", "classify"],
        inputs: list[Any],
        prompt_name: str | None = None,
        **options: Any,
    ) -> list[_Pooled]:
        """`options` are those of the method that `task` names."""
        method = partial(getattr(model, task), inputs, prompt_name=prompt_name, **options)
        if not self.truncate:
            return [_Pooled(values, False) for values in method()]
        side = truncation_side_of(model.tokenizer)
        cut: dict[str, Any] = {"truncate_to": model.max_length, "truncation_side": side}
        encode = partial(model.encode, task=task, prompt_name=prompt_name)
        lengths = list(map(len, encode(inputs, **cut)))
        longest = max(lengths, default=0)

        def is_cut(item: Any, length: int) -> bool:
            try:
                return length == longest and len(encode([item])[0]) > length
            except InputError:  # It is so long that it is not tokenised whole.
                return True

        marks = list(map(is_cut, inputs, lengths))
        return list(map(_Pooled, method(**cut), marks))

    @property
    def _marks_cuts(self) -> bool:
        return self.truncate or self.is_encoder

    def _mark(self, pooled: _Pooled) -> Fields:
        return {"truncated": pooled.is_cut} if self._marks_cuts else {}

    @property
    def _mark_type(self) -> dict[str, pa.DataType]:
        return {"truncated": pa.bool_()} if self._marks_cuts else {}


@dataclass(frozen=True, kw_only=True)
class Classifying(_Pooling):
    """What `Scoring` becomes if the model is a classifier, a reranker or a reward model."""

    add_eos: bool | None = None
    joins: bool = False  # `--join` was given, so even an encoder reads two texts as one.
    cross_encoder: str | None = None  # A language model's fingerprint lacks these settings.

    def settings(self) -> dict[str, Any]:
        joins = self.is_encoder and self.joins
        own = {"job": "classify", "cross_encoder": self.cross_encoder, "joins": joins}
        return own | self._cut_settings() | eos_settings(self.add_eos)

    def for_row(self, example: Example, model: Model) -> Example:
        """An encoder is trained on two texts as a pair, with a separator and token types."""
        fault = None
        if self.is_encoder:
            if example.for_encoder:
                example = replace(example.for_encoder, place=example.place)
            are_texts = all(isinstance(each, str) for each in (example.context, *example.targets))
            has_context = example.context or example.has_context_column
            if has_context and are_texts and not self.joins:
                example = replace(example, is_pair=True)
        if example.is_pair and example.kind == "preference":
            fault = (
                "an encoder may have been trained on a prompt and its reply as one text, or as a "
                "pair; pass --join '' for one text, as in TRL, or for pairs pass --query-column, "
                "and --document-column for each reply"
            )
        elif example.is_pair and self.add_eos:
            fault = "a pair gets the tokenizer's own separators; leave out --add-eos"
        return Example(example.place, example.fields, fault) if fault else example

    def check_join(self, example: Example, model: Model) -> None:
        if not self.is_encoder:
            super().check_join(example, model)

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Any]:
        items, are_pairs = [], []
        for example in examples:
            # The template ends a reply that follows a chat.
            add_eos = False if isinstance(example.context, Chat) else self.add_eos
            items += pairs_of(example, model, add_eos)
            are_pairs += [example.is_pair] * len(example.targets)
        results: dict[int, _Pooled] = {}
        for is_pair in sorted(set(are_pairs)):
            places = [place for place, each in enumerate(are_pairs) if each == is_pair]
            with numbered(places):
                own = [items[place] for place in places]
                inputs = own if is_pair else each_request(_joined, own)
                activation = is_pair and len(model.labels or ()) == 1
                found = self._pooled(model, "classify", inputs, activation=activation)
            results.update(zip(places, found, strict=True))
        for place, result in results.items():
            on_result(place, result)
        return [results[place] for place in range(len(items))]

    def describe(self, scored: Scored, model: Model) -> Fields:
        labels, example = model.labels or [], scored.example
        has_one, name = len(labels) == 1, "relevance_score" if example.is_pair else "reward"

        def fields(pooled: _Pooled) -> Fields:
            row = pooled.values
            own = {name: row.item()} if has_one else {"label": labels[row.argmax()], "logits": row}
            return own | self._mark(pooled)

        each = list(map(fields, scored.scores))
        if example.kind == "preference":
            margin = {"margin": each[0][name] - each[1][name]} if has_one else {}
            return {"chosen": each[0], "rejected": each[1]} | margin
        if example.kind != "choices":
            return each[0]
        if not has_one:
            return {"choices": by_column(example, each)}
        places = example.places or range(len(each))
        best = max(range(len(each)), key=lambda index: each[index][name])
        return {"best": places[best], "choices": by_column(example, each)}

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        one = {"reward": pa.float64(), "label": pa.string(), "logits": pa.list_(pa.float32())}
        if self.is_encoder or "pair" in kinds:
            one = {"relevance_score": pa.float64()} | one
        return with_parts(one | self._mark_type, kinds, "best")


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


@dataclass(frozen=True, kw_only=True)
class Embedding(_Pooling):
    pooling: str = "auto"
    normalize: bool = False
    prompt_name: str | None = None
    resolved: dict[str, Any] = field(default_factory=dict)  # This is what those mean for the model.
    images: bool = False  # Rows hold the paths of images, from the folder of their file.

    def examples(self, source: Source) -> Iterator[Example]:
        for example in source.examples():
            if self.images and example.targets:
                example = replace(example, targets=(str(source.folder / str(example.targets[0])),))
            yield example

    def for_model(self, model: Model, *others: Model) -> Task:
        if self.images and "embed_images" not in model.info["tasks"]:
            raise InputError("this model embeds only text; --image-column needs CLIP")
        if self.images and self.truncate:
            raise InputError("an image is never cut; leave out --truncate or --image-column")
        resolved = model.embedding_settings(
            self.pooling, self.normalize, prompt_name=self.prompt_name
        )
        del resolved["width"]  # Records do not hold it, since the fingerprint covers it.
        return replace(self, resolved=resolved, is_encoder=model.is_encoder)

    def settings(self) -> dict[str, Any]:
        """The fingerprint does not cover sentence-transformers' files, so "embedding" does."""
        return {
            "job": "embed",
            "prompt_name": self.prompt_name,
            "pooling": self.pooling,
            "normalize": self.normalize,
            "embedding": self.resolved,
        } | self._cut_settings()

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Any]:
        inputs: list[Any] = [example.targets[0] for example in examples]
        if self.images:
            inputs = list(map(Path, inputs))
        results = self._pooled(
            model, "embed", inputs, self.prompt_name, pooling=self.pooling, normalize=self.normalize
        )
        for index, result in enumerate(results):
            on_result(index, result)
        return results

    def describe(self, scored: Scored, model: Model) -> Fields:
        return {"vector": scored.scores[0].values} | self._mark(scored.scores[0])

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {"vector": pa.list_(pa.float32())} | self._mark_type
