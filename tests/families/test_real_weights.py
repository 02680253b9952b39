import pytest

import logitpack
from tests.families.checks import assert_close
from tests.support.models import reference_logprobs, reference_model

PAIRS = [
    ("Question: What do plants need to make sugar?\nAnswer:", " sunlight, water and air"),
    ("Question: What do plants need to make sugar?\nAnswer:", " sand"),
    ("translate English to German: The house is small.", " Das Haus ist klein."),
    ("The tide came in twice a day. " * 8, "By evening the boats were afloat again."),
]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tolerance"),
    # pythia-70m's logits are so large that transformers differs by 3e-3 between machines.
    [("EleutherAI/pythia-70m", 1e-2), ("google/flan-t5-small", 1e-3)],
)
def test_matches_transformers(name, tolerance):
    with logitpack.load(name, backend="torch", buckets=[32]) as model:
        scores = model.score(PAIRS)
        (out,) = model.generate([PAIRS[2][0]], max_new_tokens=8)
    for each in [*scores, out]:
        expected = reference_logprobs(name, each.context_ids, each.token_ids)
        assert_close(each.token_logprobs, expected, tolerance)
    inputs = model.tokenizer([PAIRS[2][0]], return_tensors="pt", return_token_type_ids=False)
    theirs = reference_model(name).generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    start = 1 if model.is_encoder_decoder else len(out.context_ids)
    assert out.token_ids.tolist() == theirs[start:].tolist()
