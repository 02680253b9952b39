"""Long sequences that branch, on caches small enough to evict, against transformers."""

import numpy as np
import pytest

import logitpack
from logitpack.backends.caches import Spare
from tests.support.models import reference_logprobs, tiny_model
from tests.support.requests import random_ids

FAMILIES = {"dense": "llama", "windowed": "gemma3_text", "hybrid": "qwen3_5_text"}
SLOW = pytest.mark.slow


def long_model(kind):
    settings = {"sliding_window": 200} if kind == "windowed" else {}
    source = tiny_model(FAMILIES[kind], max_position_embeddings=16384, **settings)
    source.set_attn_implementation("sdpa")
    for layer in source.model.layers:
        if net := getattr(layer, "linear_attn", None):  # Some heads remember thousands of tokens.
            net.A_log.data = net.A_log.new_tensor([1e-5, 1e-3, 0.03, 0.5, 8, 100]).log()
    return source


@pytest.mark.parametrize(
    ("kind", "backend", "kernels", "length"),
    [
        *((kind, "torch", "", 2500) for kind in ("windowed", "hybrid")),
        *((kind, "torch", "off", 2500) for kind in ("windowed", "hybrid")),
        *((kind, "xla", "", 2500) for kind in ("windowed", "hybrid")),
        *(
            pytest.param(kind, backend, kernels, 16000, marks=SLOW)
            for kind in FAMILIES
            for backend, kernels in [("torch", ""), ("torch", "off"), ("xla", "")]
        ),
    ],
)
def test_branches_and_evictions(kind, backend, kernels, length, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", kernels)
    monkeypatch.setattr(Spare, "within", lambda *_: Spare(rows=length // 4))
    source, trunk, other = long_model(kind), random_ids(length), random_ids(length // 2, 1)
    options = {"backend": backend, "dtype": "float32", "max_length": length + 200}
    if length < 16000:  # Fewer buckets compile sooner.
        options["buckets"] = [256]

    def branch(share):
        at = int(length * share)
        return trunk[:at], random_ids(30, at)

    with logitpack.from_transformers(source, **options) as model:
        results = model.score([(trunk[:1], trunk[1:]), branch(0.3), branch(0.95)])
        results += model.score([branch(0.99), branch(0.6)])
        results += model.generate([trunk, branch(0.6)[0]], max_new_tokens=80, eos_token_ids=[])
        results += model.score([(other[:1], other[1:])])  # It evicts the end of the trunk.
        before = model.stats
        results += model.score([branch(0.98), branch(0.1)])
        assert model.stats.tokens_computed - before.tokens_computed > length // 8
    for result in results:
        expected = reference_logprobs(source, result.context_ids, result.token_ids)
        np.testing.assert_allclose(result.token_logprobs, expected, rtol=0, atol=1e-3)
