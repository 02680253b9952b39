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

    context_ids: NDArray[np.int32]
    """The tokens that the model saw before `token_ids`. Results with the same context share one
    array, so copy it before you change it.
    """
    token_ids: NDArray[np.int32]
    """The tokens that were scored or generated."""
    token_logprobs: NDArray[np.float32]
    """Entry i is the log-probability of `token_ids[i]`, so nothing needs shifting."""
    truncated: bool = False
    """Whether some tokens lacked the start of their context."""
    top_ids: NDArray[np.int32] | None = None
    """With `top_logprobs=k`, the k likeliest tokens at each position, best first: [tokens, k]."""
    top_logprobs: NDArray[np.float32] | None = None
    """The log-probabilities of `top_ids`."""
    token_entropies: NDArray[np.float32] | None = None
    """With `entropy=True`, the entropy at each position."""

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
        """Each token's start and end in the text that you gave, in characters: [tokens, 2].

        It is `None` if you gave ids. It is found when first read, so bulk scoring does not pay.
        """
        find = vars(self).get("find_offsets")
        return None if find is None else np.asarray(find())


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(_WithOffsets, TokenScores):
    """The log-probability of a continuation or a document, in nats."""

    is_greedy: bool
    """Whether every token was the model's first choice."""
    token_ranks: NDArray[np.int32] | None = None
    """With `ranks=True`, each token's rank in the whole vocabulary. The likeliest has rank 1."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice:
    """The likeliest of a prompt's labels."""

    label: str
    """The likeliest label."""
    probabilities: NDArray[np.float64]
    """One for each label, in the labels' order. They sum to 1."""
    mass: float
    """The labels' total probability before they were scaled. If it is small, the model expected
    none of them.
    """
    scores: list[Score]
    """Each label's score as a continuation."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(_WithOffsets):
    """Two models' predictions of the same tokens. Entry i is about `token_ids[i]`."""

    context_ids: NDArray[np.int32]
    """The tokens that both models saw before `token_ids`."""
    token_ids: NDArray[np.int32]
    """The tokens that were predicted."""
    token_kl: NDArray[np.float32]
    """KL(base || other) over the whole vocabulary, in nats."""
    base_logprobs: NDArray[np.float32]
    """The base model's log-probability of each token."""
    other_logprobs: NDArray[np.float32]
    """The other model's log-probability of each token."""
    base_top_ids: NDArray[np.int32]
    """The base model's first choice."""
    other_top_ids: NDArray[np.int32]
    """The other model's first choice."""
    truncated: bool = False
    """Whether some tokens lacked the start of their context."""

    @property
    def same_top(self) -> NDArray[np.bool_]:
        """Whether the two first choices agree."""
        return np.asarray(self.base_top_ids == self.other_top_ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class Surprisal:
    """The surprisal of a sentence's words or regions."""

    texts: list[str]
    """The words or regions, in order."""
    surprisals: NDArray[np.float64]
    """For each, the sum over its tokens, in nats."""
    num_tokens: NDArray[np.int32]
    """For each, the number of its tokens."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Generation(TokenScores):
    """One sample. Its log-probabilities are the model's own, before any sampling option."""

    text: str | None
    """The new text, or `None` without a tokenizer. It leaves out an ending EOS or stop string,
    which `token_ids` keeps.
    """
    finish_reason: Literal["stop", "length"]
    """`"stop"` after an EOS or a stop string, and `"length"` after `max_new_tokens`."""
    logits: NDArray[np.float32] | None = None
    """With `return_logits=True`, the logits from which each token was drawn: [tokens, vocabulary].
    """
    text_offsets: NDArray[np.int32] | None = None
    """The character of `text` at which each token starts."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerationChunk:
    """What a stream yields for each token. Its arrays are as in `Generation`."""

    text: str | None
    """The new text. It is empty while a character or a stop string may be incomplete."""
    token_ids: NDArray[np.int32]
    """The new token, in an array."""
    token_logprobs: NDArray[np.float32]
    """Its log-probability, in an array."""
    finish_reason: Literal["stop", "length"] | None
    """`None` until the sample's last chunk."""
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    token_entropies: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    text_offsets: NDArray[np.int32] | None = None
    """The character of the whole sample's text at which the token starts."""
    index: int = 0
    """The sample's place among the results of `generate`."""


@dataclass(frozen=True)
class Status:
    """Whether a model can run, and how much work it has."""

    failure: str | None
    """Why the model can no longer run, such as the death of a replica, or `None`."""
    unfinished: int
    """The number of unfinished sequences, over all calls."""
    calls: int
    """The number of calls since the model was loaded."""

    def __add__(self, other: Self) -> Self:
        unfinished, calls = self.unfinished + other.unfinished, self.calls + other.calls
        return type(self)(self.failure or other.failure, unfinished, calls)


@dataclass(frozen=True)
class Stats:
    """Running totals since the model was loaded."""

    forwards: int = 0
    """Forward passes, both prefill and decode."""
    tokens_requested: int = 0
    """Tokens that the model would have computed if each request had run by itself."""
    tokens_computed: int = 0
    """Tokens that it did compute. A shared prefix counts once."""
    tokens_padded: int = 0
    """Tokens of padding in those forward passes."""
    compilations: int = 0
    """Graphs that were compiled."""
    tokens_cached: int = 0
    """Tokens that came from the prefix cache, and so were not computed."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))
