import numpy as np
import pytest
import torch

import logitpack
from tests.support.models import reference_logits, reference_model
from tests.support.requests import assert_match_reference

pytestmark = pytest.mark.hub
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        (GPT2, "torch"),
        (SMOL, "torch"),
        (GPT2, "xla"),
        pytest.param(SMOL, "xla", marks=pytest.mark.slow),
    ],
)
def test_logits_at_every_position_in_one_forward(name, backend):
    ids = torch.randint(40_000, (2, 205), generator=torch.Generator().manual_seed(0))
    buckets = [(512, 0)] if backend == "xla" else None  # the default set takes longer to export
    with logitpack.load(
        name, backend=backend, dtype="float32", max_length=256, buckets=buckets
    ) as model:
        logits = model.logits(ids)
        assert model.stats.forwards == 1
    expected = torch.stack([reference_logits(name, row) for row in ids])
    torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def gpt2():
    with logitpack.load(GPT2, device="cpu") as model:
        yield model


def test_no_text_is_lost_at_the_join(gpt2):
    pairs = [
        ("hello wor", "ld"),
        ("The dog", "s bark"),
        ("Go", " left!"),
        ("The dog ", "barks"),
        ("Hello", " world"),
    ]
    scores = gpt2.score(pairs)
    ids = [(score.context_ids.tolist(), score.token_ids.tolist()) for score in scores]
    assert ids[0] == ([31373, 476], [335])
    assert ids[1] == ([464, 3290], [82, 21405])
    assert ids[2][1][-1] == 0
    assert ids[3][0] == [464, 3290]
    assert ids[4] == ([15496], [995])
    assert [gpt2.tokenizer.decode(a + b) for a, b in ids] == [a + b for a, b in pairs]
    assert_match_reference(GPT2, scores, 1e-3)


@pytest.mark.parametrize("prompt", ["Until 1988, Germany was", "Until 1988, Germany was "])
def test_generating_and_scoring_agree(gpt2, prompt):
    (out,) = gpt2.generate([prompt], max_new_tokens=10, return_logits=True)
    ids = gpt2.tokenizer(prompt, return_tensors="pt").input_ids
    expected = reference_model(GPT2).generate(ids, max_new_tokens=10, do_sample=False)[0]
    assert [*out.context_ids, *out.token_ids] == expected.tolist()
    (score,) = gpt2.score([(out.context_ids, out.token_ids)])
    assert score.is_greedy
    np.testing.assert_allclose(score.token_logprobs, out.token_logprobs, atol=1e-3)
    np.testing.assert_allclose(out.logits, gpt2.logits([expected])[0][-11:-1], atol=1e-3)
