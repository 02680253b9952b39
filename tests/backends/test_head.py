"""The compiled head against whole logits, and sampling from its candidates."""

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.compiled import backend
from logitpack.backends.compiled.stages import BlockedLogits
from logitpack.backends.devices.xla import XlaDevice
from logitpack_compiler.cache import CompileCache
from tests.support.models import reference_logits, tiny_checkpoint
from tests.support.requests import assert_match_reference, random_ids


@pytest.mark.parametrize("sorts", [True, False])
@pytest.mark.parametrize("width", [5, 64, 1000])
def test_blocks_give_the_top_k_with_ties_and_banned_tokens(width, sorts):
    logits = torch.randint(9, (6, width), generator=torch.Generator().manual_seed(0)).float()
    logits[0, 3:], logits[1, : width - 3] = -torch.inf, -torch.inf
    blocked, k = BlockedLogits(logits), min(width, 7)
    best, columns = blocked.top(7, sorts)
    assert best.equal(logits.clamp_min(-1e30).topk(k).values)
    assert columns[:, 0].tolist() == logits.argmax(1).tolist()
    assert all(len(set(row)) == k for row in columns.tolist())
    assert blocked.at(columns[:, :3]).equal(best[:, :3])
    peak, total, _ = blocked.moments(entropy=True).T
    torch.testing.assert_close(peak + total.log(), logits.logsumexp(1))


@pytest.mark.parametrize("degree", [1, 4])
def test_the_top_128_and_sampling_need_no_whole_logits(degree, monkeypatch):
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1, vocab_size=20_000)
    ids, options = random_ids(9), {"max_new_tokens": 4, "temperature": 0.9, "top_k": 50, "seed": 1}
    with logitpack.load(checkpoint, backend="torch") as eager:
        samples = [each.token_ids.tolist() for each in eager.generate([ids], n=3, **options)]
    monkeypatch.delattr(backend.CompiledBackend, "logits")
    sizes = {"tp_degree": degree, "buckets": [16], "max_length": 16}
    with logitpack.load(checkpoint, backend="xla", **sizes) as model:
        (score,) = model.score([(ids[:1], ids[1:])], top_logprobs=128, entropy=True)
        generations = model.generate([ids], n=3, **options)
    expected = reference_logits(checkpoint, ids)[:-1].log_softmax(1)
    np.testing.assert_allclose(score.top_logprobs, expected.topk(128).values, atol=1e-4)
    found = np.take_along_axis(expected.numpy(), score.top_ids, 1)
    np.testing.assert_allclose(score.top_logprobs, found, atol=1e-4)
    np.testing.assert_allclose(score.token_entropies, -(expected.exp() * expected).sum(1), 1e-4)
    assert [each.token_ids.tolist() for each in generations] == samples
    assert_match_reference(checkpoint, [score, *generations])


@pytest.mark.parametrize("compiles", [True, False])
def test_an_extra_bucket_serves_only_a_large_call(compiles, monkeypatch):
    """These packs also fill both halves of the attention, and both launches of the head."""
    checkpoint = tiny_checkpoint("mistral", num_hidden_layers=1, max_position_embeddings=600)
    launched, run, programs = [], XlaDevice.run, CompileCache.programs

    def compile_or_fail(cache, graphs):
        if not compiles and any("x256" in graph.name for graph in graphs):
            raise logitpack.Error("the compiler crashed")
        return programs(cache, graphs)

    monkeypatch.setattr(backend, "BULK_TOKENS", 590)
    monkeypatch.setattr(CompileCache, "programs", compile_or_fail)
    monkeypatch.setattr(XlaDevice, "run", lambda *call: (launched.append(call[1]), run(*call)))
    with logitpack.load(checkpoint, backend="xla") as model:
        for ids in (random_ids(length, length) for length in (580, 600, 570)):
            assert_match_reference(checkpoint, model.score([(ids[:1], ids[1:])]))
    first, last = "prefill.512x600", "prefill.512x256" if compiles else "prefill.512x600"
    assert [name for name in launched if "prefill" in name][-6:] == [
        first,
        first,
        last,
        first,
        first,
        first,
    ]


def test_a_few_tokens_after_a_cached_prefix_run_in_a_narrow_pack():
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1, max_position_embeddings=600)
    history, padded = random_ids(100), []
    with logitpack.load(checkpoint, backend="xla") as model:
        for length in (60, 100):
            assert_match_reference(checkpoint, model.score([(history[:length], [5])]))
            padded.append(model.stats.tokens_padded)
    assert padded == [512 - 60, 512 - 60 + 128 - 40]
