"""The `score` object that a row gains, and its type in Arrow."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from logitpack.jobs.rows import Content, Fields, Request
from logitpack.jobs.scoring import Scored, Scoring

if TYPE_CHECKING:
    from logitpack.results import Score, TokenScores

Convert = Callable[[np.ndarray], Any]  # what is done to each per-token array


def perplexity(logprob: float, units: int | None) -> float | None:
    """None where there is nothing to divide by, or the value is beyond a float."""
    try:
        return math.exp(-logprob / units) if units else None
    except OverflowError:
        return None


def count_bytes(content: Content) -> int | None:
    return len(content.encode()) if isinstance(content, str) else None


def best_choice(logprobs: list[float]) -> int:
    """The first, if several tie."""
    return logprobs.index(max(logprobs))


def token_fields(
    result: TokenScores, tokenizer: Any, convert: Convert = np.ndarray.tolist
) -> Fields:
    ids = result.token_ids
    optional = ("top_ids", "top_logprobs", "token_entropies")
    return {
        "token_ids": convert(ids),
        "tokens": None if tokenizer is None else tokenizer.convert_ids_to_tokens(ids.tolist()),
        "token_logprobs": convert(result.token_logprobs),
    } | {name: convert(array) for name in optional if (array := getattr(result, name)) is not None}


@dataclass(frozen=True)
class Report:
    """Builds the object that is added to each row under `key`."""

    key: str = "score"
    tokens: bool = False

    def clash(self, request: Request) -> str | None:
        if self.key not in request.fields:
            return None
        return f"the row already has {self.key!r}; choose another name with --output-key"

    def describe(
        self, scored: Scored, tokenizer: Any, convert: Convert = np.ndarray.tolist
    ) -> Fields:
        request = scored.request
        if request.fault is not None:
            return {"error": request.complaint}
        each = [
            self._describe_one(score, target, tokenizer, convert)
            for score, target in zip(scored.scores, request.targets, strict=True)
        ]
        if request.kind != "choices":
            return each[0]
        best = best_choice([one["logprob"] for one in each])
        per_byte = [one["logprob"] / one["num_bytes"] for one in each if one["num_bytes"]]
        # An empty choice keeps its place, so that an index always names the same column.
        places = request.places or range(len(each))
        by_place = dict(zip(places, each, strict=True))
        return each[best] | {
            "best": places[best],
            "best_per_byte": places[best_choice(per_byte)] if len(per_byte) == len(each) else None,
            "choices": [by_place.get(place) for place in range(places[-1] + 1)],
        }

    def _describe_one(
        self, score: Score, target: Content, tokenizer: Any, convert: Convert
    ) -> Fields:
        logprob, tokens = score.logprob, len(score.token_ids)
        fields = {
            "logprob": logprob,
            "num_tokens": tokens,
            "num_bytes": count_bytes(target),
            "perplexity": perplexity(logprob, tokens),
            "is_greedy": bool(score.is_greedy),
            "truncated": bool(score.truncated),
        }
        return fields | token_fields(score, tokenizer, convert) if self.tokens else fields

    def arrow_type(self, scoring: Scoring) -> pa.StructType:
        """It depends on the options alone, so that files and blocks scored apart can be joined."""
        one = {
            "logprob": pa.float64(),
            "num_tokens": pa.int64(),
            "num_bytes": pa.int64(),
            "perplexity": pa.float64(),
            "is_greedy": pa.bool_(),
            "truncated": pa.bool_(),
        }
        ids, values = pa.list_(pa.int32()), pa.list_(pa.float32())
        if self.tokens:
            one |= {"token_ids": ids, "tokens": pa.list_(pa.string()), "token_logprobs": values}
        if scoring.top_logprobs:
            one |= {"top_ids": pa.list_(ids), "top_logprobs": pa.list_(values)}
        if scoring.entropy:
            one |= {"token_entropies": values}
        choices = {
            "best": pa.int64(),
            "best_per_byte": pa.int64(),
            "choices": pa.list_(pa.struct(one)),
        }
        return pa.struct(one | choices | {"error": pa.string()})
