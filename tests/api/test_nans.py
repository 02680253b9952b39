"""On real back ends, a client that sends NaNs again and again changes nobody's results."""

import itertools

import numpy as np
import pytest
import torch

import logitpack
from logitpack.engine.encoder import EncoderEngine
from logitpack.engine.engine import LocalEngine
from logitpack.engine.request import OutputSpec, Request
from logitpack.options import SamplingParams
from tests.api.test_clip import clip, features, pictures
from tests.support.models import tiny_model
from tests.support.requests import assert_match_reference, branching_pairs, random_ids

POISON = 300  # `innocent` never gives this id, and no model below generates it.
PACK = 16
BACK_ENDS = ["kernels", "pytorch", pytest.param("xla", marks=pytest.mark.slow)]


def innocent(ids):
    return [min(token, POISON - 1) for token in ids]


def options_of(back_end, monkeypatch):
    if back_end == "pytorch":
        monkeypatch.setenv("LOGITPACK_KERNELS", "off")
    return {"backend": "xla"} if back_end == "xla" else {"device": "cpu"}


def poisoned(family, **settings):
    """Only the embedding of `POISON` is NaN, so the head needs a matrix of its own."""
    shallow = {"num_decoder_layers": 2} if family == "t5" else {}
    source = tiny_model(family, tie_word_embeddings=False, **shallow, **settings)
    source.get_input_embeddings().weight.data[POISON] = torch.nan
    source.get_output_embeddings().weight.data[POISON] = 0
    return source


def send_again_and_again(monkeypatch, requests, kind=LocalEngine):
    """Before each step, the next of `requests` is submitted, unless the last is unanswered."""
    step, numbers, errors, waiting = kind.step, itertools.count(-1, -1), [], set()

    def step_beside_them(engine):
        if not waiting:
            request = next(requests)
            request.id = next(numbers), 0
            waiting.add(request.id)
            engine.submit([request])
        outputs = step(engine)
        errors.extend(output.error for output in outputs if output.id in waiting)
        waiting.difference_update(output.id for output in outputs)
        return outputs

    monkeypatch.setattr(kind, "step", step_beside_them)
    return errors


def bad_requests(has_encoder):
    def request(prompt, source=(5,), generates=False):
        return Request(
            np.array(prompt, np.int32),
            np.array([] if generates else [5], np.int32),
            OutputSpec(top_k=1),
            sampling=SamplingParams(max_new_tokens=2) if generates else None,
            encoder_ids=np.array(source, np.int32) if has_encoder else None,
        )

    while True:
        yield request([POISON, 4], generates=True)  # Its prefill has no output.
        yield request([3, POISON], generates=True)  # Only decode feeds the NaN.
        yield request([3], [POISON]) if has_encoder else request([3, POISON, 4])


@pytest.mark.parametrize(
    ("family", "back_end"),
    [
        ("llama", "xla"),
        *itertools.product(["llama", "t5", "qwen3_5_text"], ["kernels", "pytorch"]),
        *(pytest.param(each, "xla", marks=pytest.mark.slow) for each in ("t5", "qwen3_5_text")),
    ],
)
def test_other_calls_keep_their_progress_and_their_results(family, back_end, monkeypatch):
    source = poisoned(family)
    model = logitpack.from_transformers(source, buckets=[PACK], **options_of(back_end, monkeypatch))
    long = innocent(random_ids(10)), innocent(random_ids(80, 1))
    pairs = [tuple(map(innocent, pair)) for pair in branching_pairs(30)]
    prompts = [context for context, _ in pairs[:3]]

    def work():
        model.reset_prefix_cache()
        before = model.stats
        results = model.score([long]) + model.score(pairs)
        results += model.generate(prompts, max_new_tokens=40, eos_token_ids=[])
        assert_match_reference(source, results)
        after = model.stats
        return after.forwards - before.forwards, after.tokens_computed - before.tokens_computed

    forwards, tokens = work()
    errors = send_again_and_again(monkeypatch, bad_requests(family == "t5"))
    more_forwards, more_tokens = work()
    assert len(errors) >= 3
    assert all("NaN" in error for error in errors)
    assert more_forwards <= forwards + 4 * (len(errors) + 1)
    assert more_tokens <= tokens + 2 * PACK * len(errors)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_an_image_that_gives_nan_spoils_no_other(back_end, monkeypatch):
    reference, folder = clip()
    images, length = pictures(12), 101

    def bad_images():
        while True:
            embeds = np.full((length, 48), np.nan, np.float32)
            ids, spec = np.zeros(length, np.int32), OutputSpec(hidden_layers=(None,))
            yield Request(ids, ids[:0], spec, input_embeds=embeds)

    with logitpack.load(folder, **options_of(back_end, monkeypatch)) as model:
        errors = send_again_and_again(monkeypatch, bad_images(), EncoderEngine)
        for _ in range(2):
            found = model.embed(images)
            expected = [features(reference, image) for image in images]
            np.testing.assert_allclose(found, expected, atol=1e-4)
    assert errors
    assert all("NaN" in error for error in errors)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_layers_below_a_nan_can_be_read(back_end, monkeypatch):
    source, inputs = tiny_model("llama", num_hidden_layers=3), [random_ids(40), random_ids(5, 1)]
    source.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    model = logitpack.from_transformers(source, buckets=[PACK], **options_of(back_end, monkeypatch))
    for ids, states in zip(inputs, model.hidden_states(inputs, layers=[1]), strict=True):
        expected = source(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0]
        torch.testing.assert_close(
            states.reshape(expected.shape), expected.detach(), atol=1e-4, rtol=0
        )
    with pytest.raises(logitpack.Error, match="NaN"):
        model.logits(inputs)


def test_a_finite_output_in_the_first_half_of_a_pack_vouches_for_no_later_row():
    """A compiled pack of 256 attends in two halves, and here only the first has an output."""
    source = poisoned("llama", max_position_embeddings=512)
    model = logitpack.from_transformers(source, backend="xla", buckets=[256])
    short, stem = ([3] * 10, [5]), [9] * 200
    with pytest.raises(logitpack.Error, match=r"request 1: .*NaN"):
        model.score([short, ([*stem, POISON, *[5] * 100], [5])])
    assert_match_reference(source, model.score([short, ([*stem, 4], [5])]))
