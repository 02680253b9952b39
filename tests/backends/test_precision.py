"""In 16 bits, results are about as close to float32 as those of transformers are."""

import asyncio

import numpy as np
import pytest
import torch

import logitpack
from tests.support.configs import FAMILIES
from tests.support.models import (
    reference_logits,
    reference_logprobs,
    reference_model,
    tiny_checkpoint,
    tiny_model,
)
from tests.support.requests import branching_pairs, random_ids

CUDA = pytest.param(
    {"device": "cuda"},
    marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    id="cuda",
)
CPU = pytest.param({"device": "cpu"}, id="cpu")
XLA = pytest.param({"backend": "xla", "tp_degree": 2}, id="xla")
BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_about_as_close(ours, checkpoint, pairs, dtype=torch.bfloat16):
    exact, theirs = (
        np.concatenate(
            [reference_logprobs(reference_model(checkpoint, each), *pair) for pair in pairs]
        )
        for each in (torch.float32, dtype)
    )
    assert abs(ours - exact).mean() <= 1.5 * abs(theirs - exact).mean()


@pytest.mark.parametrize("where", [CPU, XLA, CUDA])
@pytest.mark.parametrize(
    "family", ["llama", "gemma4_text", "gpt2", "gpt_oss", "qwen3_5_text", "t5"]
)
def test_bfloat16_is_about_as_close_as_transformers(family, where):
    checkpoint, pairs = tiny_checkpoint(family), branching_pairs(12)
    with logitpack.load(checkpoint, dtype="bfloat16", buckets=[32], **where) as model:
        ours = np.concatenate([score.token_logprobs for score in model.score(pairs)])
    assert_about_as_close(ours, checkpoint, pairs)


def assert_results_about_as_close(results, checkpoint, dtype):
    ours = np.concatenate([each.token_logprobs for each in results])
    assert_about_as_close(ours, checkpoint, [(r.context_ids, r.token_ids) for r in results], dtype)


@BOTH_TYPES
@pytest.mark.parametrize("where", [CUDA])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_scores_and_generates_in_16_bits(family, where, dtype):
    """tests/families/test_parity.py does the same in float32."""
    # In bfloat16, transformers needs experts whose width is a multiple of 8.
    sizes = {"text_config": {"moe_intermediate_size": 16}} if family == "gemma4" else {}
    checkpoint, pairs = tiny_checkpoint(family, **sizes), branching_pairs(48)
    prompts = [random_ids(5 + seed, seed) for seed in range(32)]
    with logitpack.load(checkpoint, dtype=dtype, **where) as model:
        scores = model.score(pairs)
        outs = model.generate(prompts, max_new_tokens=16, temperature=1.0, seed=0, eos_token_ids=[])
    for results in (scores, outs):
        assert_results_about_as_close(results, checkpoint, dtype)


@BOTH_TYPES
@pytest.mark.parametrize("where", [CUDA])
@pytest.mark.parametrize("ranks", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_alternatives_and_ranks_over_several_tiles(tied, ranks, where, dtype):
    """A GPU makes 1,024 rows and 65,536 columns of logits at a time."""
    sizes = {"vocab_size": 70_001, "max_position_embeddings": 2048}
    checkpoint = tiny_checkpoint("llama", None, tie_word_embeddings=tied, **sizes)
    ids = np.random.default_rng(0).integers(70_001, size=2048).tolist()
    with logitpack.load(checkpoint, dtype=dtype, **where) as model:
        [score] = asyncio.run(model.score_prompts_async([ids], top_logprobs=20, ranks=ranks))
    exact, theirs = (
        reference_logits(reference_model(checkpoint, each), ids[:-1]).log_softmax(1)
        for each in (torch.float32, dtype)
    )
    targets, top_ids = torch.tensor(ids[1:])[:, None], torch.from_numpy(score.top_ids).long()
    measures = [
        (score.token_logprobs, lambda table: table.gather(1, targets)[:, 0]),
        (score.top_logprobs, lambda table: table.topk(20).values),
        (score.top_logprobs, lambda table: table.gather(1, top_ids)),
    ]
    if ranks:
        measures.append((score.token_ranks, lambda t: (t > t.gather(1, targets)).sum(1) + 1))
    for ours, measure in measures:
        expected, other = measure(exact).numpy(), measure(theirs).numpy()
        assert abs(ours - expected).mean() <= 1.5 * abs(other - expected).mean()


@BOTH_TYPES
@pytest.mark.parametrize("where", [CUDA])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text"])
def test_new_weights_may_be_on_the_device(family, where, dtype):
    """As a trainer's are, which go on changing after they were copied."""
    source, pairs = tiny_model(family, seed=1).to(where["device"], dtype), branching_pairs(48)
    with logitpack.load(tiny_checkpoint(family), dtype=dtype, **where) as model:
        model.score(pairs)
        model.update_weights(source.state_dict())
        for weight in source.parameters():
            weight.data.zero_()
        scores = model.score(pairs)
    assert_results_about_as_close(scores, tiny_checkpoint(family, seed=1), dtype)


@BOTH_TYPES
@pytest.mark.parametrize("where", [CUDA])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "qwen3_5_text"])
def test_a_nan_fails_only_its_own_request(family, where, dtype):
    checkpoint = tiny_checkpoint(family, tie_word_embeddings=False)
    source, pairs = tiny_model(family, tie_word_embeddings=False), branching_pairs(48)
    source.get_input_embeddings().weight.data[0] = torch.nan  # No pair has this id.

    async def score_together(model):
        calls = pairs[:24], [([*pairs[0][0], 0, 4], [5])], pairs[24:]
        return await asyncio.gather(*map(model.score_async, calls), return_exceptions=True)

    with logitpack.from_transformers(source, dtype=dtype, **where) as model:
        first, error, second = asyncio.run(score_together(model))
    assert isinstance(error, logitpack.Error)
    assert "NaN" in str(error)
    assert_results_about_as_close(first + second, checkpoint, dtype)


@pytest.mark.parametrize("where", [CPU, XLA, CUDA])
def test_float16_with_huge_attention_scores_and_an_unused_row(where):
    source = tiny_model("gpt2")
    for block in source.transformer.h:  # products of 250,000, which float16 cannot hold
        block.attn.c_attn.weight.data.view(48, 3, 3, 16)[:, :2, :, 0] = 0
        block.attn.c_attn.bias.data.view(3, 3, 16)[:2, :, 0] = 500
    ids, mask = torch.tensor([random_ids(90, seed) for seed in range(3)]), torch.zeros(3, 90)
    mask[0, :2] = mask[1] = 1
    with logitpack.from_transformers(source, dtype="float16", buckets=[32], **where) as model:
        logits = model.logits(ids, attention_mask=mask)
    expected = source(ids).logits.detach() * mask[..., None]
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
