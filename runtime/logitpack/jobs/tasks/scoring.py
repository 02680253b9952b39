"""The job of `logitpack score`: log-probabilities of texts, continuations, choices and replies."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs.cells import length
from logitpack.jobs.pairs import pairs_of
from logitpack.jobs.rows import Fields, Kind, Request
from logitpack.jobs.task import OnResult, Scored, Task
from logitpack.jobs.tasks.classifying import Classifying
from logitpack.text.chat import Content

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Score, TokenScores

MAX_ROW_NUMBERS = 1_000_000_000


def perplexity(logprob: float, units: int | None) -> float | None:
    """None where there is nothing to divide by, or the value is beyond a float."""
    try:
        return math.exp(-logprob / units) if units else None
    except OverflowError:
        return None


def best_choice(logprobs: list[float]) -> int:
    """The first, if several tie."""
    return logprobs.index(max(logprobs))


def token_fields(result: TokenScores, tokenizer: Any) -> Fields:
    ids = result.token_ids
    optional = ("top_ids", "top_logprobs", "token_entropies")
    return {
        "token_ids": ids,
        "tokens": None if tokenizer is None else tokenizer.convert_ids_to_tokens(ids.tolist()),
        "token_logprobs": result.token_logprobs,
    } | {name: array for name in optional if (array := getattr(result, name)) is not None}


@contextmanager
def without_warnings_of_rows() -> Iterator[None]:
    """A job counts its truncated rows once, and it has checked every join itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(lost the start|lack their leading space)")
        yield


@dataclass(frozen=True, kw_only=True)
class Scoring(Task):
    tokens: bool = False
    top_logprobs: int = 0
    entropy: bool = False
    bos_per_window: bool = False
    add_eos: bool | None = None

    @property
    def is_per_token(self) -> bool:
        return self.tokens or self.entropy or self.top_logprobs > 0

    def for_model(self, model: Model) -> Task:
        if not model.labels:
            return self
        if self.is_per_token or self.bos_per_window:
            raise InputError(
                "this model is a classifier, which has no scores for tokens; "
                "leave out --bos-per-window and the per-token flags"
            )
        return Classifying(
            key=self.key,
            skip_invalid=self.skip_invalid,
            batch_rows=self.batch_rows,
            add_eos=self.add_eos,
        )

    def settings(self) -> dict[str, Any]:
        return {
            "top_logprobs": self.top_logprobs,
            "entropy": self.entropy,
            "bos_per_window": self.bos_per_window,
            "tokens": self.is_per_token,
            "add_eos": self.add_eos is True,
            "no_add_eos": self.add_eos is False,
        }

    def output_size(self, request: Request) -> int:
        """How many ids and log-probabilities `top_logprobs` adds, at one token per character."""
        return 2 * self.top_logprobs * sum(map(length, request.targets))

    def objection(self, request: Request) -> str | None:
        if self.output_size(request) <= MAX_ROW_NUMBERS:
            return None
        return (
            f"--top-logprobs times the length of the row's text is over the limit of "
            f"{MAX_ROW_NUMBERS // 2:,}; ask for fewer, or split the text"
        )

    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        options: dict[str, Any] = {
            "top_logprobs": self.top_logprobs,
            "entropy": self.entropy,
            "on_result": on_result,
        }
        with without_warnings_of_rows():
            if requests[0].is_document:
                texts = [request.targets[0] for request in requests]
                return model.score_documents(texts, bos_per_window=self.bos_per_window, **options)
            pairs = [pair for each in requests for pair in pairs_of(each, model, self.add_eos)]
            return model.score(pairs, **options)

    def describe(self, scored: Scored, model: Model) -> Fields:
        if scored.request.kind == "choices":
            best = best_choice([score.logprob for score in scored.scores])
            return self.describe_choices(scored, model, best)
        each = self._describe_each(scored, model)
        if scored.request.kind != "preference":
            return each[0]
        chosen, rejected = each
        margin = chosen["logprob"] - rejected["logprob"]
        return {"chosen": chosen, "rejected": rejected, "margin": margin}

    def describe_choices(self, scored: Scored, model: Model, best: int) -> Fields:
        each = self._describe_each(scored, model)
        per_byte = [one["logprob"] / one["num_bytes"] for one in each if one["num_bytes"]]
        # An empty choice keeps its place, so that an index always names the same column.
        places = scored.request.places or range(len(each))
        by_place = dict(zip(places, each, strict=True))
        return each[best] | {
            "best": places[best],
            "best_per_byte": places[best_choice(per_byte)] if len(per_byte) == len(each) else None,
            "choices": [by_place.get(place) for place in range(places[-1] + 1)],
        }

    def _describe_each(self, scored: Scored, model: Model) -> list[Fields]:
        pairs = zip(scored.scores, scored.request.targets, strict=True)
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

    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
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
        fields = one | {
            "best": pa.int64(),
            "best_per_byte": pa.int64(),
            "choices": pa.list_(pa.struct(one)),
        }
        if "preference" in kinds:
            fields |= {"chosen": pa.struct(one), "rejected": pa.struct(one), "margin": pa.float64()}
        return fields
