"""Sampling from candidates gives the token that whole logits give, or says that it cannot."""

import numpy as np
import pytest
import torch

from logitpack.engine.sampler import Candidates, sample, sample_candidates
from logitpack.options import SAMPLING_OPTIONS, SamplingParams

NO_PROMPT = np.zeros(0, np.int32)


def candidates_of(logits, count=128):
    ids = np.argsort(-logits, kind="stable")[:count].astype(np.int32)
    log_total = torch.from_numpy(logits).logsumexp(0).item()
    return Candidates(ids, logits[ids], log_total, len(logits))


def peaked(seed, vocab=128256):
    """Probabilities fall with a power of the rank, as a language model's do."""
    return np.random.default_rng(seed).permutation(-2 * np.log1p(np.arange(vocab, dtype="f4")))


def test_candidates_never_change_the_choice():
    random, settled = np.random.default_rng(0), 0

    def pick(*values):
        return values[random.integers(len(values))]

    for seed in range(3000):
        logits = peaked(seed, pick(7, 40, 2000)) * pick(0.2, 0.6, 1, 3) + pick(-5, 0, 9)
        logits = pick(
            logits, logits.round(), np.where(logits < np.sort(logits)[-3], -np.inf, logits)
        )
        likely = np.argsort(-logits)[:40]
        bias = pick(None, None, None, {int(random.choice(likely)): pick(-100.0, 2.0, 9.0)})
        params = SamplingParams(
            max_new_tokens=9,
            temperature=pick(0, 1e-320, 0.3, 0.7, 1, 1, 1.5, 9),
            top_k=pick(0, 0, 0, 1, 5, 15, 16, 30),
            top_p=pick(1, 1, 1e-9, 0.5, 0.9, 0.99),
            min_p=pick(0, 0, 0, 1e-4, 0.1),
            repetition_penalty=pick(1, 1, 1, 1, 1.3, 5, 0.8),
            presence_penalty=pick(0, 0, 0, 2, -1),
            frequency_penalty=pick(0, 0, 0, 0.5),
            logit_bias=SAMPLING_OPTIONS["logit_bias"].checked("logit_bias", bias, len(logits)),
            min_new_tokens=pick(0, 0, 9),
            eos_token_ids=frozenset([int(likely[0]), 10**6]),
            seed=seed,
        )
        history = params, random.choice(likely, 6), random.choice(likely, pick(0, 4)).tolist()
        token = sample_candidates(candidates_of(logits, 16), *history)
        assert token in (None, sample(logits, *history))
        settled += token is not None
    assert settled > 1800


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0, "top_k": 50},
        {"temperature": 1.1, "top_p": 0.9},
        {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.2},
    ],
)
def test_candidates_settle_the_usual_options_in_a_large_vocabulary(options):
    params, generated = SamplingParams(max_new_tokens=4, seed=5, **options), []
    for step in range(4):
        logits = peaked(step)
        token = sample(logits, params, NO_PROMPT, generated)
        assert sample_candidates(candidates_of(logits), params, NO_PROMPT, generated) == token
        generated.append(token)
