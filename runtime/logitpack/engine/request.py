"""What the engine is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from logitpack.arrays import Floats, Ids
from logitpack.options import SamplingParams

RequestId = tuple[int, int]  # These are the number of a call, and the request's index in it.

# A generation is promised rows for this many more tokens. One that goes further may be preempted.
_PROMISED_TOKENS = 256


class OutputSpec(NamedTuple):
    """What a request wants at each of its wanted positions."""

    top_k: int = 0  # Above 0, it gets the next token's log-probability and the k likeliest tokens.
    entropy: bool = False
    logits: bool = False
    hidden_layers: tuple[int | None, ...] = ()  # None is the last state, after the final norm.
    ranks: bool = False  # A score also gets each token's rank in the vocabulary.
    temperature: float = 1.0  # A score's logits are divided by it.
    alternatives: tuple[int, ...] = ()  # A generation gets these ids in place of the likeliest.
    mean: bool = False  # An encoder gives one output, the mean of the wanted last states.


LAST_STATE = OutputSpec(hidden_layers=(None,))
MEAN_STATE = LAST_STATE._replace(mean=True)


@dataclass(slots=True, eq=False)
class Request:
    """One sequence to score, to generate from, or to take logits or hidden states of."""

    prompt: Ids  # Requests that share this array are planned without a copy for each.
    continuation: Ids  # These are to be scored, or have been generated so far.
    spec: OutputSpec
    prompt_outputs: int = 1  # Outputs are wanted at this many of the prompt's last positions.
    sampling: SamplingParams | None = None  # Only a generation has it.
    encoder_ids: Ids | None = None
    id: RequestId = (0, 0)
    # Only requests with the same salt share a prefix. It is below 2**62, and 0 stands for none.
    salt: int = field(default=0, kw_only=True)
    # With these options, a score's last token is not the one given, but is sampled in its place.
    last_sampling: SamplingParams | None = field(default=None, kw_only=True)
    # An isolated request shares no forward, to show whether it causes a NaN.
    isolated: bool = field(default=False, kw_only=True)
    # The next request will extend this one, so it stays cached even beyond the cache's capacity.
    will_be_extended: bool = field(default=False, kw_only=True)
    # The rest are for encoders. With a `position`, the only output is wanted there, and a
    # `continuation` of one token is scored as that position's own.
    position: int | None = field(default=None, kw_only=True)
    token_type_ids: Ids | None = field(default=None, kw_only=True)
    # [tokens, width]: an image, as the first layer's input.
    input_embeds: Floats | None = field(default=None, kw_only=True)

    @property
    def length(self) -> int:
        """The number of tokens to prefill.

        Scoring only predicts its last token. Generation feeds its last in its first decode step.
        """
        total = len(self.prompt) + len(self.continuation)
        return total - 1 if self.spec.top_k else total

    @property
    def first_wanted(self) -> int:
        """The first position whose output is wanted. Generation wants none from prefill."""
        if self.sampling:
            return self.length
        return len(self.prompt) - self.prompt_outputs

    @property
    def encoder_length(self) -> int:
        return 0 if self.encoder_ids is None else len(self.encoder_ids)

    def decode_rows(self, generated: int = 0) -> int:
        """The rows of the KV cache to keep free for a generation's next tokens."""
        budget = self.sampling.max_new_tokens if self.sampling else 0
        return min(budget - max(generated, len(self.continuation)), _PROMISED_TOKENS)


class TokenOutputs(NamedTuple):
    """Arrays whose first axis is the position. Those that were not asked for are None."""

    token_ids: Any = None  # This is the next token, whether it was given or sampled.
    logprobs: Any = None
    top_ids: Any = None  # [positions, k], best first
    top_logprobs: Any = None
    entropies: Any = None
    logits: Any = None  # [positions, vocabulary]
    hidden_states: Any = None  # [positions, layers, width]
    ranks: Any = None  # The likeliest token has rank 1.

    def at(self, positions: slice | np.ndarray) -> Self:
        return type(self)(*[each if each is None else each[positions] for each in self])

    def split(self, bounds: Sequence[int]) -> list[Self]:
        """The positions from each of `bounds` up to the next."""
        runs = list(map(slice, bounds, bounds[1:]))
        fields = ([None] * len(runs) if f is None else map(f.__getitem__, runs) for f in self)
        return list(map(type(self), *fields))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = zip(*parts, strict=True)
        return cls._make(None if each[0] is None else np.concatenate(each) for each in fields)


class RequestOutput(NamedTuple):
    """A generation gets one of these for each token, and any other request one in all."""

    id: RequestId
    values: TokenOutputs
    finished: bool = True
    error: str | None = None  # Why this request failed. Other requests are not affected.

    @classmethod
    def failure(cls, request_id: RequestId, reason: str) -> Self:
        return cls(request_id, TokenOutputs(), error=reason)

    @property
    def request(self) -> int:
        """The request's index in its call."""
        return self.id[1]
