"""Checks of a loaded model against transformers, for the stand-ins and for a real chip alike."""

import numpy as np
import torch

from tests.support.models import reference_distributions, reference_logits, reference_logprobs

TEXT_PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " a city on the Seine, with two million people."),
    ("Until 1988, Germany was " + "divided, and then it was not. " * 9, "So it goes."),
]


def branching_pairs(vocab, longest):
    """Ids that share beginnings, span several small packs and touch both ends of the vocabulary."""
    random = np.random.default_rng(0)
    trunk = random.integers(3, vocab, longest - 6).tolist()
    cuts = [1, 5, 5, len(trunk) // 2, len(trunk), len(trunk)]
    return [(trunk[:cut], [*random.integers(3, vocab, 3).tolist(), vocab - 1, 0]) for cut in cuts]


def check_scores(model, reference, pairs, tolerance=1e-4):
    """Returns the largest difference."""
    scores = model.score(pairs)
    expected = [reference_logprobs(reference, s.context_ids, s.token_ids) for s in scores]
    difference = np.concatenate([s.token_logprobs for s in scores]) - np.concatenate(expected)
    np.testing.assert_allclose(difference, 0, atol=tolerance)
    return np.abs(difference).max()


def check_logits(model, reference, ids, tolerance=1e-4):
    [logits] = model.logits([ids])
    expected = reference_logits(reference, ids).log_softmax(-1)
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=tolerance, rtol=0)


def check_greedy_generation(model, reference, prompts, tokens=6, tolerance=1e-4):
    """Each token is transformers' first choice after those before it, which is greedy search."""
    for out in model.generate(prompts, max_new_tokens=tokens, eos_token_ids=[]):
        best = reference_distributions(reference, out.context_ids, out.token_ids).max(-1)
        assert len(out.token_ids) == tokens
        assert list(out.token_ids) == best.indices.tolist()
        np.testing.assert_allclose(out.token_logprobs, best.values, atol=tolerance)
