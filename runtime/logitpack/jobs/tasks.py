"""The kinds of job: what the model does with each row, and what the row gains."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa

import logitpack
from logitpack.arguments import each_request, numbered, with_way_to_cut
from logitpack.arrays import Floats
from logitpack.errors import Error, InputError
from logitpack.jobs import BATCH_ROWS
from logitpack.jobs.rows import WORD_REMEDY, Columns, Example, Fields, Word, with_texts
from logitpack.text.cells import length
from logitpack.text.chat import Chat, Content
from logitpack.text.pairs import Preference, label_pairs, preferences

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Source
    from logitpack.model import Model
    from logitpack.results import Choice, Comparison, Score, Surprisal, TokenScores

CONTEXT_TOKENS = 24  # A comparison keeps this much of a token's context, to show it in.
_MAX_ROW_NUMBERS = 1_000_000_000
_IDS = ("token_ids", "base_top_ids", "other_top_ids")
_VALUES = ("token_kl", "base_logprobs", "other_logprobs")
_WORD_LISTS = {"words": pa.string(), "surprisals": pa.float64(), "num_tokens": pa.int32()}
_WORD_COLUMNS = ("position", "word", "surprisal", "num_tokens")
_LONGEST_REPEATED = 200  # A longer cell is not repeated on the line of each word of its row.
_PAIR_REMEDY = (
    "a classifier, such as a cross-encoder; with a language model, score one text after the other "
    "with --context-column and --continuation-column"
)

Advance = Callable[[float], None]  # It is given the fraction of a row that was just scored.
OnResult = Callable[[int, Any], object]  # It is the `on_result` of `Model.score`.


@dataclass(frozen=True, slots=True)
class Scored:
    """An example with one result per target, or none if it has a fault."""

    example: Example
    scores: tuple[Any, ...] = ()


class RowError(InputError):
    """A row that cannot be scored."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Each row gains an object under `key`."""

    key: str = "score"
    skip_invalid: bool = False
    batch_rows: int = BATCH_ROWS
    batch_size: ClassVar[int] = 4_000_000  # It counts characters of input and numbers of output.
    has_totals: ClassVar[bool] = False  # The results are read back at the end, to be summed.

    @abstractmethod
    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Any]:
        """One result for each target of each example. The examples are all documents, or none is.

        An error's `request` is an index among those targets. Calling `on_result` is optional.
        """

    @abstractmethod
    def describe(self, scored: Scored, model: Model) -> Fields:
        """The object that a row without a fault gains. Its values may be NumPy arrays."""

    @abstractmethod
    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        """The type of each key that `describe` may give for these kinds of row."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The task's name as "job", and the options that `--resume` must find unchanged."""

    def for_model(self, model: Model, *others: Model) -> Task:
        """The task that does this job with these models. It is called once, after they load."""
        return self

    def examples(self, source: Source) -> Iterator[Example]:
        """One example for each row of `source`, in order."""
        return source.examples()

    def objection(self, example: Example) -> str | None:
        """A message that refuses the whole job on account of this row."""
        return None

    def for_row(self, example: Example, model: Model) -> Example:
        """What the row asks of this model. It may gain a fault."""
        return example

    def output_size(self, example: Example) -> int:
        """About how many numbers the row's results hold, beyond a few for each character."""
        return 0

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        """For each line of row `number` in a table: its own cells, and those that it gains."""
        yield own, dict(_flattened(self.key, result))

    def adds_table_column(self, name: str) -> bool:
        return name.startswith(f"{self.key}.")

    def clash(self, name: str) -> str:
        """The message for a row that has a column which the job would add."""
        return f"the row already has {name!r}; choose another name with --output-key"

    def result(self, scored: Scored, model: Model) -> Fields:
        if scored.example.fault is not None:
            return {"error": scored.example.complaint}
        return self.describe(scored, model)

    def arrow_type(self, kinds: Collection[str]) -> pa.StructType:
        """It does not depend on the values, so that files and blocks scored apart can be joined."""
        return pa.struct(self.arrow_fields(kinds) | {"error": pa.string()})

    def batches(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        """Cuts depend only on the rows since the last cut, so a resumed job makes the same ones."""
        batch: list[Example] = []
        size = 0
        for example in examples:
            batch.append(example)
            size += example.size + self.output_size(example)
            if (len(batch) >= self.batch_rows or size >= self.batch_size) and example.ends_text:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def check(self, example: Example) -> None:
        if example.fault is not None and not self.skip_invalid:
            raise RowError(example.complaint)

    def check_join(self, example: Example, model: Model) -> None:
        """It refuses the whole job. A model with an encoder never reads the two texts as one."""
        if example.glued and not model.is_encoder_decoder:
            raise InputError(
                f"{example.place}: the context and what follows it would run together, as in "
                f"{example.glued!r}; pass --join ' ' to put a space between them, or --join '' if "
                "the cut is meant to lie inside a word"
            )

    def run(
        self, model: Model, batch: list[Example], advance: Advance = lambda _: None
    ) -> list[Scored]:
        """A row that the model refuses stops the job, or with `skip_invalid` gets a fault."""
        batch = [self.for_row(example, model) for example in batch]
        results = [Scored(example) for example in batch]
        for example in batch:
            self.check(example)
            self.check_join(example, model)
        sound = [row for row, example in enumerate(batch) if example.fault is None]
        groups = [
            [row for row in sound if batch[row].is_document],
            [row for row in sound if not batch[row].is_document],
        ]

        def on_result(index: int, _: Any) -> None:
            advance(1 / len(batch[owners[index]].targets))

        while groups:
            if not (rows := groups.pop()):
                continue
            owners = [row for row in rows for _ in batch[row].targets]
            try:
                scores = iter(self.call(model, [batch[row] for row in rows], on_result))
            except Error as error:
                if error.request is None:
                    raise
                culprit = owners[error.request]
                fault = with_way_to_cut(error.reason, "pass --truncate")
                results[culprit] = Scored(replace(batch[culprit], fault=fault))
                self.check(results[culprit].example)
                # A call reports one fault. Halving keeps many faults from costing a call each
                # over the whole batch.
                rows.remove(culprit)
                groups += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                continue
            for row in rows:
                results[row] = Scored(batch[row], tuple(next(scores) for _ in batch[row].targets))
        return results


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value inside objects and lists of objects, under a name like score.choices.0.logprob."""
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = {index: each for index, each in enumerate(value) if each is not None}
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}", each)
    else:
        yield name, value


def _pairs_of(example: Example, model: Model, add_eos: bool | None = None) -> list[Any]:
    """By default only the replies of a preference row get an EOS, as TRL gives them one."""
    tokenizer = model.tokenizer
    is_preference = example.kind == "preference"
    if add_eos is None:
        add_eos = is_preference and getattr(tokenizer, "eos_token", None) is not None
    targets = [_with_eos(target, tokenizer) if add_eos else target for target in example.targets]
    if is_preference and not model.is_encoder_decoder:
        return preferences(example.context, *targets)
    return [(example.context, target) for target in targets]


def _label_pairs_of(example: Example, model: Model, join: str | None) -> list[tuple[Any, str]]:
    labels = tuple(map(str, example.targets))
    return label_pairs(example.context, labels, join, model.tokenizer, model.is_encoder_decoder)


def _with_eos(target: Any, tokenizer: Any) -> Any:
    """As in TRL, text gets one EOS, and a chat's turn has its own marker."""
    if not isinstance(target, str):
        return target
    if (eos := getattr(tokenizer, "eos_token", None)) is None:
        raise InputError("this model has no EOS token; leave out --add-eos")
    return target.removesuffix(eos) + str(eos)


def _is_classifier(model: Model) -> bool:
    """A language model that was saved as a reranker has a label too, and still scores text."""
    return bool(model.labels) and "score" not in model.info["tasks"]


def perplexity(logprob: float, units: int | None) -> float | None:
    """None where there is nothing to divide by, or the value is beyond a float."""
    try:
        return math.exp(-logprob / units) if units else None
    except OverflowError:
        return None


def _by_column(example: Example, results: list[Fields]) -> list[Fields | None]:
    """An empty choice keeps its place, so that an index always names the same column."""
    by_place = dict(zip(example.places or range(len(results)), results, strict=True))
    return [by_place.get(place) for place in range(max(by_place) + 1)]


def _eos_settings(add_eos: bool | None) -> dict[str, bool]:
    return {"add_eos": add_eos is True, "no_add_eos": add_eos is False}


def _with_parts(one: Fields, kinds: Collection[str], *indices: str) -> dict[str, pa.DataType]:
    """The types of one text's fields, and of the same for each choice or reply."""
    fields = one | dict.fromkeys(indices, pa.int64()) | {"choices": pa.list_(pa.struct(one))}
    if "preference" in kinds:
        fields |= {"chosen": pa.struct(one), "rejected": pa.struct(one), "margin": pa.float64()}
    return fields


def token_fields(result: TokenScores, tokenizer: Any) -> Fields:
    ids = result.token_ids
    optional = ("top_ids", "top_logprobs", "token_entropies")
    return {
        "token_ids": ids,
        "tokens": None if tokenizer is None else tokenizer.convert_ids_to_tokens(ids.tolist()),
        "token_logprobs": result.token_logprobs,
    } | {name: array for name in optional if (array := getattr(result, name)) is not None}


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
        return _Classifying(**shared, is_encoder=model.is_encoder, joins=self.join is not None)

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
        } | _eos_settings(self.add_eos)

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
        pairs = [pair for each in examples for pair in _pairs_of(each, model, self.add_eos)]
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
            "choices": _by_column(scored.example, each),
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
        return _with_parts(one, kinds, "best", "best_per_byte")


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
        labels = [
            _with_eos(each, model.tokenizer) if self.add_eos else each for each in self.labels
        ]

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
        pairs = _label_pairs_of(example, model, self.join)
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


class _Pooled(NamedTuple):
    values: Floats  # It is a vector, or a number for each label.
    is_cut: bool


@dataclass(frozen=True, kw_only=True)
class _Pooling(Task):
    """A job in which the model reads each input whole, so that a long one is refused or cut."""

    truncate: bool = False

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
        side = getattr(model.tokenizer, "truncation_side", "right")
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

    def _mark(self, pooled: _Pooled) -> Fields:
        return {"truncated": pooled.is_cut} if self.truncate else {}

    @property
    def _mark_type(self) -> dict[str, pa.DataType]:
        return {"truncated": pa.bool_()} if self.truncate else {}


@dataclass(frozen=True, kw_only=True)
class _Classifying(_Pooling):
    """What `Scoring` becomes if the model is a classifier, a reranker or a reward model."""

    add_eos: bool | None = None
    is_encoder: bool = False
    joins: bool = False  # `--join` was given, so even an encoder reads two texts as one.
    cross_encoder: str | None = None  # A language model's fingerprint lacks these settings.

    def settings(self) -> dict[str, Any]:
        own = {"job": "classify", "truncate": self.truncate, "cross_encoder": self.cross_encoder}
        return own | _eos_settings(self.add_eos)

    def for_row(self, example: Example, model: Model) -> Example:
        """An encoder is trained on two texts as a pair, with a separator and token types."""
        fault = None
        if self.is_encoder:
            if example.for_encoder:
                example = replace(example.for_encoder, place=example.place)
            are_texts = all(isinstance(each, str) for each in (example.context, *example.targets))
            if example.context and are_texts and not self.joins:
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
            items += _pairs_of(example, model, add_eos)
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
            return {"choices": _by_column(example, each)}
        places = example.places or range(len(each))
        best = max(range(len(each)), key=lambda index: each[index][name])
        return {"best": places[best], "choices": _by_column(example, each)}

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        one = {"reward": pa.float64(), "label": pa.string(), "logits": pa.list_(pa.float32())}
        if self.is_encoder or "pair" in kinds:
            one = {"relevance_score": pa.float64()} | one
        return _with_parts(one | self._mark_type, kinds, "best")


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
        return replace(self, resolved=resolved)

    def settings(self) -> dict[str, Any]:
        """The fingerprint does not cover sentence-transformers' files, so "embedding" does."""
        return {
            "job": "embed",
            "prompt_name": self.prompt_name,
            "pooling": self.pooling,
            "normalize": self.normalize,
            "embedding": self.resolved,
            "truncate": self.truncate,
        }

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
                inputs += _label_pairs_of(example, model, self.join)
            else:
                inputs += example.targets if example.is_document else _pairs_of(example, model)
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


@dataclass(frozen=True, kw_only=True)
class Surprisals(Task):
    """Each row gains a value for each word or region of its text."""

    columns: Columns
    key: str = "surprisal"
    bits: bool = False
    bow_correction: bool = False
    batch_size = 200_000  # Progress shows only between batches, and sentences share little.

    def settings(self) -> dict[str, Any]:
        return {"job": "surprisal", "bits": self.bits, "bow_correction": self.bow_correction}

    def call(self, model: Model, examples: list[Example], on_result: OnResult) -> list[Surprisal]:
        for index, example in enumerate(examples):
            if example.kind != "regions" and not isinstance(example.targets[0], str):
                raise InputError("ids and chats have no words to measure; give text", index)
        sentences: list[Any] = [example.targets[0] for example in examples]
        return model.surprisal(sentences, bow_correction=self.bow_correction)

    def describe(self, scored: Scored, model: Model) -> Fields:
        [result] = scored.scores
        return {
            "words": result.texts,
            "surprisals": result.surprisals / self._unit,
            "num_tokens": result.num_tokens,
        }

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {name: pa.list_(each) for name, each in _WORD_LISTS.items()}

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        """A line for each word. A row with no words keeps a line, so that no item is lost."""
        words = zip(*(result.get(name, ()) for name in _WORD_LISTS), strict=True)
        lines = (
            dict(zip(_WORD_COLUMNS, (n, *word), strict=True)) for n, word in enumerate(words, 1)
        )
        start = {} if self.columns.regions else {"input_row": number}
        error = {"error": result["error"]} if "error" in result else {}
        yield own, self._named(start | next(lines, dict.fromkeys(_WORD_COLUMNS)) | error)
        if result.get("words"):
            repeated = self._repeated(own)
            yield from ((repeated, self._named(start | line)) for line in lines)

    def adds_table_column(self, name: str) -> bool:
        names = (*self._table_columns, "error") if self.skip_invalid else self._table_columns
        return name in self._named(dict.fromkeys(names))

    def clash(self, name: str) -> str:
        message = super().clash(name)
        return f"{message}, or {WORD_REMEDY}" if name == "word" else message

    @property
    def _unit(self) -> float:
        return math.log(2) if self.bits else 1

    @property
    def _table_columns(self) -> tuple[str, ...]:
        return _WORD_COLUMNS if self.columns.regions else ("input_row", *_WORD_COLUMNS)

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

    def examples(self, source: Source) -> Iterator[Example]:
        return with_texts(cast("Iterator[Word]", source.examples()), source.name)

    def run(
        self, model: Model, batch: list[Example], advance: Advance = lambda _: None
    ) -> list[Scored]:
        words = cast("list[Word]", batch)
        texts = [list(rows) for _, rows in groupby(words, lambda word: id(word.text))]
        joined: list[Example] = [replace(rows[0], targets=(list(rows[0].text),)) for rows in texts]
        results = []
        for rows, text in zip(texts, super().run(model, joined, advance), strict=True):
            for word in rows:
                fault = word.fault or text.example.fault
                results.append(Scored(replace(word, fault=fault), text.scores))
        return results

    def describe(self, scored: Scored, model: Model) -> Fields:
        [text] = scored.scores
        index = cast("Word", scored.example).index
        return {
            "surprisal": float(text.surprisals[index] / self._unit),
            "num_tokens": int(text.num_tokens[index]),
        }

    def arrow_fields(self, kinds: Collection[str]) -> dict[str, pa.DataType]:
        return {"surprisal": pa.float64(), "num_tokens": pa.int32()}

    def table_lines(
        self, number: int, own: Fields, result: Fields
    ) -> Iterator[tuple[Fields, Fields]]:
        yield own, self._named(dict.fromkeys(self._table_columns) | result)

    @property
    def _table_columns(self) -> tuple[str, ...]:
        return "surprisal", "num_tokens"
