"""Long sequences that branch, on caches small enough to evict, against transformers."""

import itertools

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.caches import Spare
from tests.support.models import reference_logprobs, tiny_model
from tests.support.requests import random_ids

FAMILIES = {"dense": "llama", "windowed": "gemma3_text", "hybrid": "qwen3_5_text"}
PATHS = {
    "kernels": {"backend": "torch", "device": "cpu"},
    "no-kernels": {"backend": "torch", "device": "cpu"},
    "cuda": {"backend": "torch", "device": "cuda"},
    "xla": {"backend": "xla"},
}
SLOW = pytest.mark.slow
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def long_model(kind):
    settings = {"sliding_window": 200} if kind == "windowed" else {}
    source = tiny_model(FAMILIES[kind], max_position_embeddings=16384, **settings)
    source.set_attn_implementation("sdpa")
    for layer in source.model.layers:
        if net := getattr(layer, "linear_attn", None):  # Some heads remember thousands of tokens.
            net.A_log.data = net.A_log.new_tensor([1e-5, 1e-3, 0.03, 0.5, 8, 100]).log()
    return source


def branch_and_evict(source, length, monkeypatch, **options):
    """Scores and generations, the last of which are computed again after an eviction."""
    monkeypatch.setattr(Spare, "within", lambda *_: Spare(rows=length // 4))
    trunk, other = random_ids(length), random_ids(length // 2, 1)
    if length < 16000:  # Fewer buckets compile sooner.
        options["buckets"] = [256]

    def branch(share):
        at = int(length * share)
        return trunk[:at], random_ids(30, at)

    with logitpack.from_transformers(source, max_length=length + 200, **options) as model:
        results = model.score([(trunk[:1], trunk[1:]), branch(0.3), branch(0.95)])
        results += model.score([branch(0.99), branch(0.6)])
        results += model.generate([trunk, branch(0.6)[0]], max_new_tokens=80, eos_token_ids=[])
        results += model.score([(other[:1], other[1:])])  # It evicts the end of the trunk.
        before = model.stats
        results += model.score([branch(0.98), branch(0.1)])
        assert model.stats.tokens_computed - before.tokens_computed > length // 8
    return results


def cases():
    for kind, where, length in itertools.product(FAMILIES, PATHS, (2500, 16000)):
        marks = [SLOW] * (length == 16000) + [NO_GPU] * (where == "cuda")
        if kind != "dense" or length == 16000:
            yield pytest.param(kind, where, length, marks=marks)


@pytest.mark.parametrize(("kind", "where", "length"), list(cases()))
def test_branches_and_evictions(kind, where, length, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", "off" if where == "no-kernels" else "")
    source = long_model(kind)
    for result in branch_and_evict(source, length, monkeypatch, dtype="float32", **PATHS[where]):
        expected = reference_logprobs(source, result.context_ids, result.token_ids)
        np.testing.assert_allclose(result.token_logprobs, expected, rtol=0, atol=1e-3)


@NO_GPU
@pytest.mark.parametrize("length", [2500, pytest.param(16000, marks=SLOW)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", FAMILIES)
def test_16_bits_on_a_gpu_are_about_as_close_as_transformers(
    kind, dtype, length, monkeypatch, tmp_path
):
    source = long_model(kind)
    results = branch_and_evict(source, length, monkeypatch, dtype=dtype, device="cuda")
    source.save_pretrained(tmp_path)  # A cast in memory would also round the rotary frequencies.
    rounded = type(source).from_pretrained(tmp_path, dtype=dtype)

    @torch.no_grad()
    def logprobs(model, result):
        ids = torch.from_numpy(np.concatenate([result.context_ids, result.token_ids])).long().cuda()
        logits = model.cuda()(ids[None, :-1], use_cache=False).logits[0].float()
        found = logits.log_softmax(1).gather(1, ids[1:, None])
        return found[-len(result.token_ids) :, 0].cpu().numpy()

    ours = np.concatenate([each.token_logprobs for each in results])
    exact, theirs = (
        np.concatenate([logprobs(model, each) for each in results]) for model in (source, rounded)
    )
    assert abs(ours - exact).mean() <= 1.5 * abs(theirs - exact).mean()
