"""What the model does with each row, and what the row gains. This file has what all jobs share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from logitpack.arguments import with_way_to_cut
from logitpack.errors import Error, InputError
from logitpack.jobs import BATCH_ROWS
from logitpack.jobs.rows import Example, Fields
from logitpack.text.pairs import label_pairs, preferences

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Source
    from logitpack.model import Model
    from logitpack.results import TokenScores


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


def pairs_of(example: Example, model: Model, add_eos: bool | None = None) -> list[Any]:
    """By default only the replies of a preference row get an EOS, as TRL gives them one."""
    tokenizer = model.tokenizer
    is_preference = example.kind == "preference"
    if add_eos is None:
        add_eos = is_preference and getattr(tokenizer, "eos_token", None) is not None
    targets = [with_eos(target, tokenizer) if add_eos else target for target in example.targets]
    if is_preference and not model.is_encoder_decoder:
        return preferences(example.context, *targets)
    return [(example.context, target) for target in targets]


def label_pairs_of(example: Example, model: Model, join: str | None) -> list[tuple[Any, str]]:
    labels = tuple(map(str, example.targets))
    return label_pairs(example.context, labels, join, model.tokenizer, model.is_encoder_decoder)


def with_eos(target: Any, tokenizer: Any) -> Any:
    """As in TRL, text gets one EOS, and a chat's turn has its own marker."""
    if not isinstance(target, str):
        return target
    if (eos := getattr(tokenizer, "eos_token", None)) is None:
        raise InputError("this model has no EOS token; leave out --add-eos")
    return target.removesuffix(eos) + str(eos)


def perplexity(logprob: float, units: int | None) -> float | None:
    """None where there is nothing to divide by, or the value is beyond a float."""
    try:
        return math.exp(-logprob / units) if units else None
    except OverflowError:
        return None


def by_column(example: Example, results: list[Fields]) -> list[Fields | None]:
    """An empty choice keeps its place, so that an index always names the same column."""
    by_place = dict(zip(example.places or range(len(results)), results, strict=True))
    return [by_place.get(place) for place in range(max(by_place) + 1)]


def eos_settings(add_eos: bool | None) -> dict[str, bool]:
    return {"add_eos": add_eos is True, "no_add_eos": add_eos is False}


def with_parts(one: Fields, kinds: Collection[str], *indices: str) -> dict[str, pa.DataType]:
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
