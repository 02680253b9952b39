"""The jobs that give log-probabilities: of texts, for a perplexity, and of labels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from logitpack.arguments import numbered
from logitpack.errors import InputError
from logitpack.jobs.rows import Example, Fields
from logitpack.jobs.tasks import (
    OnResult,
    Scored,
    Task,
    by_column,
    eos_settings,
    label_pairs_of,
    pairs_of,
    perplexity,
    token_fields,
    with_eos,
    with_parts,
)
from logitpack.jobs.tasks.pooling import Classifying
from logitpack.text.cells import length
from logitpack.text.chat import Content

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Choice, Score

_MAX_ROW_NUMBERS = 1_000_000_000
_PAIR_REMEDY = (
    "a classifier, such as a cross-encoder; with a language model, score one text after the other "
    "with --context-column and --continuation-column, and with an embedder use logitpack embed"
)


def _is_classifier(model: Model) -> bool:
    """A language model that was saved as a reranker has a label too, and still scores text."""
    return bool(model.labels) and "score" not in model.info["tasks"]


@dataclass(frozen=True, kw_only=True)
class Scoring(Task):
    tokens: bool = False
    top_logprobs: int = 0
    entropy: bool = False
    bos_per_window: bool = False
    add_eos: bool | None = None
    join: str | None = None
    reranks: bool = False  # Flags name the columns of a pair.
    truncate: bool = False

    @property
    def is_per_token(self) -> bool:
        return self.tokens or self.entropy or self.top_logprobs > 0

    def for_model(self, model: Model, *others: Model) -> Task:
        if self.reranks and not model.labels:
            raise InputError(f"--query-column and --document-column need {_PAIR_REMEDY}")
        if not (self.reranks or _is_classifier(model)):
            self._refuse_truncation()
            if self.add_eos and model.is_encoder:
                raise InputError("a masked model scores no EOS; leave out --add-eos")
            return self
        if self.is_per_token or self.bos_per_window:
            raise InputError(
                "this model is a classifier, which has no scores for tokens; "
                "leave out --bos-per-window and the per-token flags"
            )
        names = ("key", "skip_invalid", "batch_rows", "add_eos", "truncate")
        shared = {name: getattr(self, name) for name in names}
        if self.reranks:
            shared["cross_encoder"] = model.info.get("cross_encoder")
        return Classifying(**shared, is_encoder=model.is_encoder, joins=self.join is not None)

    def _refuse_truncation(self) -> None:
        if self.truncate:
            raise InputError(
                "--truncate is for a classifier, and this model is not one; leave it out, and see "
                "--max-length for how a long row is scored"
            )

    def for_row(self, example: Example, model: Model) -> Example:
        if not example.is_pair:
            return example
        needs = "--query-column and --document-column here" if model.labels else _PAIR_REMEDY
        return Example(example.place, example.fields, f"the row is a pair, which needs {needs}")

    def settings(self) -> dict[str, Any]:
        return {
            "top_logprobs": self.top_logprobs,
            "entropy": self.entropy,
            "bos_per_window": self.bos_per_window,
            "tokens": self.is_per_token,
        } | eos_settings(self.add_eos)

    def output_size(self, example: Example) -> int:
        """How many ids and log-probabilities `top_logprobs` adds, at one token per character."""
        return 2 * self.top_logprobs * sum(map(length, example.targets))

    def objection(self, example: Example) -> str | None:
        if self.output_size(example) <= _MAX_ROW_NUMBERS:
            return None
        return (
            f"--top-logprobs times the length of the row's text is over the limit of "
            f"{_MAX_ROW_NUMBERS // 2:,}; ask for fewer, or split the text"
        )

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Any]:
        options: dict[str, Any] = {
            "top_logprobs": self.top_logprobs,
            "entropy": self.entropy,
            "on_result": on_result,
        }
        if examples[0].is_document:
            texts = [example.targets[0] for example in examples]
            return model.score_documents(texts, bos_per_window=self.bos_per_window, **options)
        pairs = [pair for each in examples for pair in pairs_of(each, model, self.add_eos)]
        return model.score(pairs, **options)

    def describe(self, scored: Scored, model: Model) -> Fields:
        if scored.example.kind == "choices":
            best = int(np.argmax([score.logprob for score in scored.scores]))
            return self._describe_choices(scored, model, best)
        each = self._describe_each(scored, model)
        if scored.example.kind != "preference":
            return each[0]
        chosen, rejected = each
        margin = chosen["logprob"] - rejected["logprob"]
        return {"chosen": chosen, "rejected": rejected, "margin": margin}

    def _describe_choices(self, scored: Scored, model: Model, best: int) -> Fields:
        each = self._describe_each(scored, model)
        per_byte = [one["logprob"] / one["num_bytes"] for one in each if one["num_bytes"]]
        places = scored.example.places or range(len(each))
        best_per_byte = places[int(np.argmax(per_byte))] if len(per_byte) == len(each) else None
        return each[best] | {
            "best": places[best],
            "best_per_byte": best_per_byte,
            "choices": by_column(scored.example, each),
        }

    def _describe_each(self, scored: Scored, model: Model) -> list[Fields]:
        pairs = zip(scored.scores, scored.example.targets, strict=True)
        return [self._describe_one(score, target, model.tokenizer) for score, target in pairs]

    def _describe_one(self, score: Score, target: Content, tokenizer: Any) -> Fields:
        logprob, tokens = score.logprob, len(score.token_ids)
        fields = {
            "logprob": logprob,
            "num_tokens": tokens,
            "num_bytes": len(target.encode()) if isinstance(target, str) else None,
            "perplexity": perplexity(logprob, tokens),
            "is_greedy": bool(score.is_greedy),
            "truncated": bool(score.truncated),
        }
        return fields | token_fields(score, tokenizer) if self.is_per_token else fields

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        one = {
            "logprob": pa.float64(),
            "num_tokens": pa.int64(),
            "num_bytes": pa.int64(),
            "perplexity": pa.float64(),
            "is_greedy": pa.bool_(),
            "truncated": pa.bool_(),
        }
        ids, values = pa.list_(pa.int32()), pa.list_(pa.float32())
        if self.is_per_token:
            one |= {"token_ids": ids, "tokens": pa.list_(pa.string()), "token_logprobs": values}
        if self.top_logprobs:
            one |= {"top_ids": pa.list_(ids), "top_logprobs": pa.list_(values)}
        if self.entropy:
            one |= {"token_entropies": values}
        return with_parts(one, kinds, "best", "best_per_byte")


@dataclass(frozen=True, kw_only=True)
class Perplexity(Scoring):
    """A row's score, with what else the totals of a corpus need."""

    has_totals = True

    def for_model(self, model: Model, *others: Model) -> Task:
        if _is_classifier(model):
            raise InputError(
                f"{model.info['name']} is a classifier, which gives tokens no probabilities and so "
                "has no perplexity; logitpack score gives its logits or rewards"
            )
        return self

    def settings(self) -> dict[str, Any]:
        return {"job": "perplexity", "bos_per_window": self.bos_per_window}

    def objection(self, example: Example) -> str | None:
        if example.kind not in ("choices", "preference"):
            return None
        held = "choices" if example.kind == "choices" else "two replies"
        return f"the row has {held}, which have no one perplexity; use logitpack score"

    def describe(self, scored: Scored, model: Model) -> Fields:
        [text] = scored.example.targets
        is_document = scored.example.is_document
        words = len(text.split()) if isinstance(text, str) else None
        return super().describe(scored, model) | {"num_words": words, "is_document": is_document}

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return super().arrow_fields(kinds) | {"num_words": pa.int64(), "is_document": pa.bool_()}


@dataclass(frozen=True, kw_only=True)
class Choosing(Scoring):
    """A row's targets are the labels, and the result of each is the row's one `Choice`."""

    labels: tuple[str, ...]

    def for_model(self, model: Model, *others: Model) -> Task:
        if _is_classifier(model):
            raise InputError(
                "this model is a classifier, with labels of its own; leave out --labels"
            )
        self._refuse_truncation()
        return self

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Any]:
        count = len(self.labels)
        labels = [with_eos(each, model.tokenizer) if self.add_eos else each for each in self.labels]

        def on_choice(row: int, choice: Choice) -> None:
            for index in range(row * count, (row + 1) * count):
                on_result(index, choice)

        with numbered(range(0, len(examples) * count, count)):
            choices = model.choose(
                [example.context for example in examples],
                labels,
                join=self.join,
                top_logprobs=self.top_logprobs,
                entropy=self.entropy,
                on_result=on_choice,
            )
        return [choice for choice in choices for _ in range(count)]

    def describe(self, scored: Scored, model: Model) -> Fields:
        example, choice = scored.example, scored.scores[0]
        pairs = label_pairs_of(example, model, self.join)
        example = replace(example, targets=tuple(text for _, text in pairs))
        best = int(choice.probabilities.argmax())
        return {
            "label": self.labels[best],
            "probabilities": dict(zip(self.labels, choice.probabilities.tolist(), strict=True)),
            "label_mass": choice.mass,
        } | self._describe_choices(Scored(example, tuple(choice.scores)), model, best)

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return super().arrow_fields(kinds) | {
            "label": pa.string(),
            "probabilities": pa.struct(dict.fromkeys(self.labels, pa.float64())),
            "label_mass": pa.float64(),
        }
