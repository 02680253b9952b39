"""One sequence that is being generated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from logitpack.backends.reduction import Floats
from logitpack.running.readers import Predictions
from logitpack.running.sampling import Sampling
from logitpack.scheduling.plan import Ids


@dataclass(frozen=True, kw_only=True)
class Prompt:
    ids: Ids
    source: Ids | None  # what the encoder is fed
    budget: int
    eos_ids: frozenset[int]
    least: int = 0  # tokens drawn before an EOS may be
    stops: Callable[[Sequence[int], int], bool] | None  # given all ids, and how many are new
    sampling: Sampling
    seed: tuple[int, ...]


class Drawn(NamedTuple):
    token_ids: Ids
    predictions: Predictions
    logits: Floats | None
    finish_reason: Literal["stop", "length"]


class Stream:
    def __init__(self, place: int, prompt: Prompt, rows: Ids) -> None:
        self.place, self.prompt = place, prompt
        self.rows = rows  # of the pool, by position, with room for its whole budget
        self.ids: list[int] = prompt.ids.tolist()
        self._random = np.random.default_rng(prompt.seed)
        self._predictions: list[tuple[np.ndarray, ...]] = []
        self._logits: list[Floats] = []

    @property
    def takes_argmax(self) -> bool:
        return self.prompt.sampling.is_argmax and len(self._predictions) >= self.prompt.least

    def choose(self, logits: Floats) -> int:
        if len(self._predictions) < self.prompt.least:
            logits = logits.copy()
            logits[[eos for eos in self.prompt.eos_ids if 0 <= eos < len(logits)]] = -np.inf
        return self.prompt.sampling.choose(logits, self.ids, self._random)

    def add(
        self, token: int, prediction: tuple[np.ndarray, ...], logits: Floats | None
    ) -> Drawn | None:
        """The result, if this token ends it."""
        self.ids.append(token)
        self._predictions.append(prediction)
        if logits is not None:
            self._logits.append(logits.copy())
        prompt, count = self.prompt, len(self._predictions)
        stopped = token in prompt.eos_ids or (prompt.stops and prompt.stops(self.ids, count))
        if not stopped and count < prompt.budget:
            return None
        return Drawn(
            np.array(self.ids[-count:], np.int32),
            Predictions(*map(np.stack, zip(*self._predictions, strict=True))),
            np.stack(self._logits) if self._logits else None,
            "stop" if stopped else "length",
        )
