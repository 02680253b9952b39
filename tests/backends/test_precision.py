"""In 16 bits, results are about as close to float32 as those of transformers are."""

import numpy as np
import pytest
import torch

import logitpack
from tests.support.configs import FAMILIES
from tests.support.models import reference_logprobs, reference_model, tiny_checkpoint, tiny_model
from tests.support.requests import branching_pairs, random_ids

CUDA = pytest.param(
    {"device": "cuda"},
    marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    id="cuda",
)
CPU = pytest.param({"device": "cpu"}, id="cpu")
XLA = pytest.param({"backend": "xla", "tp_degree": 2}, id="xla")


def assert_about_as_close(ours, checkpoint, pairs):
    exact, theirs = (
        np.concatenate(
            [reference_logprobs(reference_model(checkpoint, dtype), *pair) for pair in pairs]
        )
        for dtype in (torch.float32, torch.bfloat16)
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


@pytest.mark.parametrize("where", [CUDA])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_scores_and_generates_in_bfloat16(family, where):
    """tests/families/test_parity.py does the same in float32."""
    # In bfloat16, transformers needs experts whose width is a multiple of 8.
    sizes = {"text_config": {"moe_intermediate_size": 16}} if family == "gemma4" else {}
    checkpoint, pairs = tiny_checkpoint(family, **sizes), branching_pairs(48)
    prompts = [random_ids(5 + seed, seed) for seed in range(32)]
    with logitpack.load(checkpoint, dtype="bfloat16", **where) as model:
        scores = model.score(pairs)
        outs = model.generate(prompts, max_new_tokens=16, temperature=1.0, seed=0, eos_token_ids=[])
    for results in (scores, outs):
        ours = np.concatenate([each.token_logprobs for each in results])
        assert_about_as_close(ours, checkpoint, [(r.context_ids, r.token_ids) for r in results])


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
