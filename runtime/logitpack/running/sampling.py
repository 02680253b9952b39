"""Chooses a token from logits, with transformers' meaning and order of the options."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitpack.backends.reduction import Floats


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and self.repetition_penalty == 1

    def choose(self, logits: Floats, seen: Sequence[int], random: np.random.Generator) -> int:
        scores = logits.astype(np.float64)
        if self.repetition_penalty != 1:
            ids, penalty = np.array(seen), self.repetition_penalty
            scores[ids] = np.where(scores[ids] < 0, scores[ids] * penalty, scores[ids] / penalty)
        if self.temperature == 0:
            return int(scores.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature leaves only the best
            scores = (scores - scores.max()) / self.temperature
        kept = np.flatnonzero(scores >= self._least_kept(scores))
        # The Gumbel-max trick, with noise for every id: unlike a search of the cumulative sum, its
        # outcome hardly ever turns on the last bits of the logits, which vary with the batch.
        noise = -np.log(-np.log(random.random(len(scores))[kept]))
        return int(kept[(scores[kept] + noise).argmax()])

    def _least_kept(self, scores: np.ndarray) -> float:
        least = -np.inf
        if 0 < self.top_k < len(scores):
            least = np.partition(scores, -self.top_k)[-self.top_k]
        if self.top_p < 1:
            descending = np.sort(scores[scores >= least])[::-1]
            mass = np.cumsum(np.exp(descending))
            least = descending[mass.searchsorted(self.top_p * mass[-1])]
        return float(least)
