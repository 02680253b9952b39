import numpy as np
import pytest

import logitpack
from tests.support.requests import random_ids

LONG = {"max_new_tokens": 40, "eos_token_ids": []}


@pytest.mark.parametrize("stop", [None, ["e", "at"]])
def test_the_chunks_add_up_to_what_generate_gives(model, stop):
    options = {**LONG, "temperature": 1.0, "seed": 1, "stop": stop, "top_logprobs": 2}
    chunks = list(model.stream("the cat", **options))
    (whole,) = model.generate(["the cat"], **options)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [c.finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    for field in ("token_ids", "token_logprobs", "top_ids", "top_logprobs"):
        joined = np.concatenate([getattr(chunk, field) for chunk in chunks])
        np.testing.assert_allclose(joined, getattr(whole, field), atol=1e-4)


def test_closing_a_stream_aborts_its_request(model):
    before, stream = model.stats.forwards, model.stream([9], **LONG)
    next(stream)
    stream.close()
    model.score([(random_ids(40), [5])])
    assert model.stats.forwards - before == 1 + 3


def test_a_short_score_does_not_wait_for_a_generation(model):
    stream = model.stream([9], **LONG)
    next(stream)
    before = model.stats.forwards
    model.score([([5, 6], [7])])
    assert model.stats.forwards - before <= 2
    assert len(list(stream)) == 39


def test_bad_input_is_refused_before_the_first_chunk_is_asked_for(torch_model):
    with pytest.raises(logitpack.InputError, match="temperature"):
        torch_model.stream("the", temperature=-1)


def test_closing_the_model_ends_its_streams_with_an_error(checkpoint):
    with logitpack.load(checkpoint, device="cpu") as model:
        stream = model.stream([9], **LONG)
        next(stream)
    assert model.stats.forwards == 1
    with pytest.raises(logitpack.Error, match="closed"):
        next(stream)
    for call in (lambda: model.stream([9]), lambda: model.stream_batch([[9]])):
        with pytest.raises(logitpack.Error, match="closed"):  # It does not wait to be read.
            call()
