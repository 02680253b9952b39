"""Chooses the next token from logits, with transformers' meaning and order of the options."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitpack.arrays import Floats, Ids


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int
    min_new_tokens: int = 0  # no EOS is sampled among the first this many tokens
    eos_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    # These three are OpenAI's. The two penalties count generated tokens only.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: tuple[int, ...] = (0,)

    def takes_argmax(self, generated: int) -> bool:
        """Whether the next token is the model's first choice, so that no logits are needed."""
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        is_plain = self.temperature == 0 and self.repetition_penalty == 1 and not shifts
        return is_plain and generated >= self.min_new_tokens


def sample(logits: Floats, params: SamplingParams, prompt: Ids, generated: Sequence[int]) -> int:
    """The choice depends on the arguments alone, so a sequence can be resumed anywhere."""
    scores = _penalised(logits, params, prompt, generated)
    if params.temperature == 0:
        return int(scores.argmax())
    with np.errstate(over="ignore"):  # a tiny temperature leaves only the best
        scores = (scores - scores.max()) / params.temperature
    kept = np.flatnonzero(scores >= _lowest_kept(scores, params))
    # This is the Gumbel-max trick, with noise for every id. Unlike a search of the cumulative sum,
    # its outcome hardly ever turns on the last bits of the logits, which vary with the batch.
    bits = np.random.PCG64(params.seed).advance(len(generated) * len(scores))
    noise = -np.log(-np.log(np.random.Generator(bits).random(len(scores))[kept]))
    return int(kept[(scores[kept] + noise).argmax()])


def _penalised(
    logits: Floats, params: SamplingParams, prompt: Ids, generated: Sequence[int]
) -> np.ndarray:
    scores = logits.astype(np.float64)
    for token, bias in params.logit_bias:
        scores[token] += bias
    if (penalty := params.repetition_penalty) != 1:
        seen = np.concatenate([prompt, np.array(generated, np.int32)])
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if params.presence_penalty or params.frequency_penalty:
        ids, counts = np.unique(np.array(generated, np.int32), return_counts=True)
        scores[ids] -= params.presence_penalty + params.frequency_penalty * counts
    if len(generated) < params.min_new_tokens:
        scores[[eos for eos in params.eos_ids if 0 <= eos < len(scores)]] = -np.inf
    return scores


def _lowest_kept(scores: np.ndarray, params: SamplingParams) -> float:
    """The lowest score that top-k, top-p and min-p leave. The best of `scores` is 0."""
    lowest = -np.inf
    if 0 < params.top_k < len(scores):
        lowest = np.partition(scores, -params.top_k)[-params.top_k]
    if params.top_p < 1:
        descending = np.sort(scores[scores >= lowest])[::-1]
        mass = np.cumsum(np.exp(descending))
        lowest = descending[mass.searchsorted(params.top_p * mass[-1])]
    return float(max(lowest, np.log(params.min_p)) if params.min_p else lowest)
