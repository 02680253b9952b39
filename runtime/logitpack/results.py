"""What calls return. Per-token fields are NumPy arrays, and log-probabilities are in nats."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, fields
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenScores:
    """Entry i of each per-token field describes the distribution that predicts `token_ids[i]`."""

    context_ids: NDArray[np.int32]  # what the model saw before `token_ids`
    token_ids: NDArray[np.int32]
    token_logprobs: NDArray[np.float32]
    truncated: bool = False  # the context lost its start
    top_ids: NDArray[np.int32] | None = None  # [tokens, k], best first
    top_logprobs: NDArray[np.float32] | None = None  # [tokens, k]
    token_entropies: NDArray[np.float32] | None = None

    @property
    def logprob(self) -> float:
        """The sum of `token_logprobs`, in float64."""
        return float(self.token_logprobs.sum(dtype=np.float64))


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithOffsets:
    find_offsets: InitVar[Callable[[], NDArray[np.int32]] | None] = None

    def __post_init__(self, find_offsets: Callable[[], NDArray[np.int32]] | None) -> None:
        vars(self)["find_offsets"] = find_offsets

    @cached_property
    def offsets(self) -> NDArray[np.int32] | None:
        """[tokens, 2]: each token's characters in the text that was given for it, or None for ids.

        They are found when first read, so that scoring in bulk does not pay for them.
        """
        find = vars(self).get("find_offsets")
        return None if find is None else np.asarray(find())


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(_WithOffsets, TokenScores):
    """The log-probability of a continuation or a document."""

    is_greedy: bool  # every token was the model's first choice


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice:
    """The likeliest of a prompt's labels."""

    label: str
    probabilities: NDArray[np.float64]  # in the labels' order, summing to 1
    mass: float  # the labels' total probability, before they were scaled to sum to 1
    scores: list[Score]  # of each label as a continuation


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(_WithOffsets):
    """Two models' predictions of the same tokens. Entry i is about `token_ids[i]`."""

    context_ids: NDArray[np.int32]
    token_ids: NDArray[np.int32]
    token_kl: NDArray[np.float32]  # KL(base || other), over the whole vocabulary
    base_logprobs: NDArray[np.float32]
    other_logprobs: NDArray[np.float32]
    base_top_ids: NDArray[np.int32]  # each model's first choice
    other_top_ids: NDArray[np.int32]
    truncated: bool = False

    @property
    def same_top(self) -> NDArray[np.bool_]:
        return np.asarray(self.base_top_ids == self.other_top_ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class Surprisal:
    """A sentence's words or regions, in order, each with the sum over its tokens."""

    texts: list[str]
    surprisals: NDArray[np.float64]  # in nats
    num_tokens: NDArray[np.int32]


@dataclass(frozen=True, eq=False, kw_only=True)
class Generation(TokenScores):
    """Generated tokens, with the model's own log-probabilities, before any sampling option."""

    text: str | None  # without the ending EOS or stop string; None without a tokenizer
    finish_reason: Literal["stop", "length"]
    logits: NDArray[np.float32] | None = None  # [tokens, vocabulary]
    text_offsets: NDArray[np.int32] | None = None  # where each token starts in `text`


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerationChunk:
    """What a stream yields for each token."""

    text: str | None  # It is empty while a character or a stop string may be incomplete.
    token_ids: NDArray[np.int32]
    token_logprobs: NDArray[np.float32]
    finish_reason: Literal["stop", "length"] | None  # None until the last chunk
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    token_entropies: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    text_offsets: NDArray[np.int32] | None = None  # where the token starts in the sample's text
    index: int = 0  # of the sample, in the order of `generate`'s results


@dataclass(frozen=True)
class Status:
    """What a monitor wants to know."""

    failure: str | None  # Why the model cannot run any more, such as the death of a replica.
    unfinished: int  # sequences, over all calls
    calls: int  # since the model was loaded

    def __add__(self, other: Self) -> Self:
        unfinished, calls = self.unfinished + other.unfinished, self.calls + other.calls
        return type(self)(self.failure or other.failure, unfinished, calls)


@dataclass(frozen=True)
class Stats:
    """Running totals since the model was loaded."""

    forwards: int = 0  # packs and decode steps
    tokens_requested: int = 0  # what one forward per request would have been fed
    tokens_computed: int = 0
    tokens_padded: int = 0
    compilations: int = 0
    tokens_cached: int = 0  # taken from the prefix cache, and so not computed

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))
