"""Random requests that share prefixes, and the check of their scores."""

import numpy as np

from tests.support.configs import VOCAB
from tests.support.models import reference_logprobs


def random_ids(length, seed=0, least=3):
    return np.random.default_rng(seed).integers(least, VOCAB, length).tolist()


def branching_pairs(count=10, seed=0):
    random, trunk = np.random.default_rng(seed), random_ids(40, seed)
    return [
        (
            trunk[: random.integers(1, 40)] + random_ids(random.integers(0, 5), random),
            random_ids(random.integers(1, 20), random),
        )
        for _ in range(count)
    ]


def assert_match_reference(checkpoint, results, tolerance=1e-4):
    """`results` are scores or generations."""
    assert results
    for result in results:
        expected = reference_logprobs(checkpoint, result.context_ids, result.token_ids)
        np.testing.assert_allclose(result.token_logprobs, expected, atol=tolerance, rtol=0)
