"""minicons' pseudo-log-likelihoods, which are the reference for masked models."""

import functools

import numpy as np
import pytest


@functools.cache
def masked_scorer(name):
    scorers = pytest.importorskip("minicons.scorer")
    scorer = scorers.MaskedLMScorer(str(name), PLL_metric="within_word_l2r")
    scorer.tokenizer.batch_encode_plus = scorer.tokenizer.__call__  # transformers 5 dropped it.
    return scorer


def masked_logprobs(name, text, metric="within_word_l2r"):
    [values] = masked_scorer(name).sequence_score([text], np.asarray, PLL_metric=metric)
    return values


def conditional_logprobs(name, context, continuation):
    scorer = masked_scorer(name)
    [values] = scorer.conditional_score(context, continuation, separator="", reduction=np.asarray)
    return values
