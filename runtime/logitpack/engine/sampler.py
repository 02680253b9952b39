"""Chooses the next token from logits, with transformers' meaning and order of the options."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitpack.arrays import Floats, Ids
from logitpack.errors import Error
from logitpack.layers.basic import MASK_VALUE
from logitpack.options import SamplingParams

# The device adds up a row's probabilities in float32, so their total may be off by this much.
_TOTAL_ERROR = 2e-4
# Skipping to one token's random number costs about as much as drawing this many.
_DRAWS_PER_SKIP = 500
_ROUNDING = 1e-9  # This is far more than the error of a score in float64.
_MOST_BIASED = 256  # With a bias on more tokens, the whole row is quicker than the candidates.


class Candidates(NamedTuple):
    """The best logits of one row, and what is known of the rest."""

    ids: Ids
    logits: Floats  # They descend, so no other token's logit is above the last.
    log_total: float  # This is the log of the sum of exp(logit) over the whole vocabulary.
    vocab_size: int


def sample(logits: Floats, params: SamplingParams, prompt: Ids, generated: Sequence[int]) -> int:
    """The choice depends on the arguments alone, so a sequence can be resumed anywhere."""
    scores = logits.astype(np.float64)
    for ids, penalise in _penalties(params, prompt, generated, len(scores)):
        scores[ids] = penalise(scores[ids])
    best = int(scores.argmax())
    if scores[best] == -np.inf:
        raise Error("logit_bias and min_new_tokens leave no token to choose; ban fewer")
    if params.temperature == 0:
        return best
    with np.errstate(over="ignore"):  # A tiny temperature leaves only the best.
        scores -= scores[best]
        scores /= params.temperature
    # This is the Gumbel-max trick, with noise for every id. Unlike a search of the cumulative sum,
    # its outcome hardly ever turns on the last bits of the logits, which vary with the batch.
    step, lowest = len(generated), _lowest_kept(scores, params)
    if lowest > -np.inf:
        kept = np.flatnonzero(scores >= lowest)
        uniforms = _uniforms(params, step, len(scores), kept)
    else:
        # A token can win only with more noise than the best has, and enough to make up its score.
        uniforms = _uniforms(params, step, len(scores))
        own, most = _gumbel(np.array([uniforms[best], uniforms.max()]))
        kept = np.flatnonzero(
            (scores >= own - most - _ROUNDING) & (uniforms >= uniforms[best] - _ROUNDING)
        )
        uniforms = uniforms[kept]
    return int(kept[(scores[kept] + _gumbel(uniforms)).argmax()])


def sample_candidates(
    candidates: Candidates, params: SamplingParams, prompt: Ids, generated: Sequence[int]
) -> int | None:
    """The token that `sample` would choose, or None if that depends on the other logits."""
    vocab = candidates.vocab_size
    floor = max(candidates.logits.item(-1), MASK_VALUE)  # No other token's logit is above this.
    count = np.count_nonzero(candidates.logits > floor)
    ids, logits = candidates.ids[:count], candidates.logits[:count].astype(np.float64)
    if params.repetition_penalty < 1:  # It raises low logits by more than it raises `floor`.
        return None
    if (bias := params.logit_bias) and (
        isinstance(bias.ids, slice) or len(bias.ids) > _MOST_BIASED
    ):
        return None
    scores, penalties = logits, _penalties(params, prompt, generated, vocab)
    if penalties:
        # Other tokens with a penalty join the candidates, at the highest logit that they may have.
        others = np.setdiff1d(np.concatenate([each for each, _ in penalties]), ids)
        ids, scores = np.append(ids, others), np.append(logits, np.full(len(others), floor))
        order = ids.argsort()
        for penalised, penalise in penalties:
            places = order[ids.searchsorted(penalised, sorter=order)]
            scores[places] = penalise(scores[places])
        if (scores[count:] > floor).any():
            return None
    best = float(scores.max(initial=floor))
    if best <= floor:
        return None
    if params.temperature == 0:
        return int(ids[scores == best].min())

    is_known = scores > floor
    with np.errstate(over="ignore"):
        scores, ceiling = (scores - best) / params.temperature, (floor - best) / params.temperature
    # The lowest score that is kept lies between these two. Below `ceiling`, scores are unknown.
    known = scores[is_known]
    if (params.top_k and params.top_k <= len(known)) or params.top_p == 1:
        lowest = highest = _lowest_kept(np.append(known, -np.inf), params)
    else:
        least, most = _other_mass(candidates, logits, floor, len(ids), best, params.temperature)
        least = 0.0 if params.top_k else least  # Top-k may leave none of the other tokens.
        most += np.exp(scores[~is_known]).sum()
        lowest, highest = (_top_p_cutoff(known, mass, params) for mass in (most, least))

    kept = np.flatnonzero(is_known & (scores >= lowest))
    kept = kept[ids[kept].argsort()]
    rival = -np.inf  # A token of unknown score can reach at most this with its noise.
    if lowest > ceiling:
        uniforms = _uniforms(params, len(generated), vocab, ids[kept])
    else:
        every = _uniforms(params, len(generated), vocab)
        uniforms = every[ids[kept]]
        every[ids[kept]] = 0
        rival = ceiling + _gumbel(every.max(keepdims=True)).item()
    noisy = scores[kept] + _gumbel(uniforms)
    winner = kept[noisy.argmax()]
    return int(ids[winner]) if scores[winner] >= highest and noisy.max() > rival else None


def _other_mass(
    candidates: Candidates,
    logits: np.ndarray,
    floor: float,
    listed: int,
    best: float,
    temperature: float,
) -> tuple[float, float]:
    """Bounds on the sum of exp((logit - best) / temperature) over the tokens that are not listed.

    The listed tokens are those of `logits`, and some more that are at or below `floor`. The others'
    probability is known, and the sum is at an extreme if they share it evenly or lie at `floor`.
    """
    others, log_total = candidates.vocab_size - listed, candidates.log_total
    if others <= 0:
        return 0.0, 0.0
    mass = 1 - np.exp(logits - log_total).sum()
    least = mass - _TOTAL_ERROR - (listed - len(logits)) * math.exp(floor - log_total)

    def extremes(probability: float) -> list[float]:
        log_mass = math.log(probability) + log_total
        even = min(log_mass - math.log(others), floor)
        sums = [log_mass - each + (each - best) / temperature for each in (even, floor)]
        limit = math.log(others) + (floor - best) / temperature
        return [math.exp(min(each, limit)) for each in sums]

    return min(extremes(least)) if least > 0 else 0.0, max(extremes(max(mass, 0) + _TOTAL_ERROR))


def _penalties(
    params: SamplingParams, prompt: Ids, generated: Sequence[int], vocab_size: int
) -> list[tuple[Any, Callable[[np.ndarray], np.ndarray]]]:
    """In the order in which they apply: some token ids, and what becomes of their scores."""
    penalties: list[tuple[Any, Callable[[np.ndarray], np.ndarray]]] = []
    if bias := params.logit_bias:
        penalties.append((bias.ids, lambda scores: scores + bias.values))
    if (factor := params.repetition_penalty) != 1:
        seen = np.concatenate([prompt, np.array(generated, np.int32)])
        penalties.append((seen, lambda x: np.where(x < 0, x * factor, x / factor)))
    if params.presence_penalty or params.frequency_penalty:
        ids, counts = np.unique(np.array(generated, np.int32), return_counts=True)
        shifts = params.presence_penalty + params.frequency_penalty * counts
        penalties.append((ids, lambda scores: scores - shifts))
    if len(generated) < params.min_new_tokens:
        banned = np.array(
            [eos for eos in params.eos_token_ids or () if 0 <= eos < vocab_size], np.int32
        )
        penalties.append((banned, lambda scores: np.full_like(scores, -np.inf)))
    return penalties


def _uniforms(
    params: SamplingParams, step: int, vocab_size: int, ids: np.ndarray | None = None
) -> np.ndarray:
    """The random numbers of `ids`, which ascend. The seed's stream has one for each step and id."""
    bits = np.random.PCG64(((params.seed or 0) % 2**64, *params.substream))
    if ids is None or len(ids) * _DRAWS_PER_SKIP > vocab_size:
        every = np.random.Generator(bits.advance(step * vocab_size)).random(vocab_size)
        return every if ids is None else every[ids]
    draw, skip, uniforms = np.random.Generator(bits).random, bits.advance, []
    position = -step * vocab_size
    for token in ids.tolist():
        skip(token - position)
        uniforms.append(draw())
        position = token + 1
    return np.array(uniforms)


def _gumbel(uniforms: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(-np.log(uniforms)))


def _lowest_kept(scores: np.ndarray, params: SamplingParams) -> float:
    """The lowest score that top-k, top-p and min-p leave. The best of `scores` is 0."""
    lowest = -np.inf
    if params.top_k and params.top_k < len(scores):
        lowest = np.partition(scores, -params.top_k)[-params.top_k]
        scores = scores[scores >= lowest]
    other_mass = 0.0
    if params.top_p < 1:
        # The tokens below this weight have under half of what top-p drops, so they need no sorting.
        weights = np.exp(scores)
        is_sorted = weights >= (1 - params.top_p) * weights.sum() / (2 * len(scores))
        scores, other_mass = scores[is_sorted], (weights * ~is_sorted).sum()
    return max(float(lowest), _top_p_cutoff(scores, other_mass, params))


def _top_p_cutoff(scores: np.ndarray, other_mass: float, params: SamplingParams) -> float:
    """The lowest score that top-p and min-p leave, if lower scores weigh `other_mass` in all."""
    lowest = -np.inf
    if params.top_p < 1:
        descending = np.sort(scores)[::-1]
        mass = np.cumsum(np.exp(descending))
        last = mass.searchsorted(params.top_p * (mass[-1] + other_mass))
        if last < len(scores):
            lowest = descending[last]
    if params.min_p:
        lowest = max(lowest, np.log(params.min_p))
    return float(lowest)
