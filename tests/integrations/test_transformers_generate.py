"""`generate` of the transformers-shaped model, against transformers' own."""

import functools
import shutil
import warnings

import pytest
import torch
import transformers

import logitpack
from logitpack.integrations.transformers import LogitpackModel
from tests.support.models import generating_checkpoint, reference_model, tiny_checkpoint

# A test that does not expect the warning thereby proves that logitpack's decoder ran.
pytestmark = pytest.mark.filterwarnings("error:logitpack's decoder lacks")

IDS = torch.tensor([[5, 9, 33, 4, 8], [0, 0, 5, 9, 41], [0, 200, 14, 15, 16]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@functools.cache
def pair(family):
    folder = generating_checkpoint(family)
    return LogitpackModel.from_pretrained(folder), reference_model(folder)


def early_eos(family):
    """Ids that end two rows early, at different steps."""
    greedy = pair(family)[1].generate(**BATCH, max_new_tokens=8)
    return [int(greedy[0, -7]), int(greedy[1, -4])]


def assert_same(family, inputs=BATCH, **options):
    ours, theirs = (model.generate(**inputs, **options) for model in pair(family))
    assert type(ours) is type(theirs)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    close(ours.logits, theirs.logits)
    close(ours.scores, theirs.scores)
    return ours


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_generation_config_gives_the_same_sequences_logits_and_scores(family):
    config = transformers.GenerationConfig(
        max_new_tokens=8, eos_token_id=early_eos(family), pad_token_id=3, **EVERYTHING
    )
    assert (assert_same(family, generation_config=config).sequences[:, -1] == 3).any()


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9},
        {"max_new_tokens": 9, "min_new_tokens": 6},
        {"max_length": 12, "min_length": 9},
        {"max_new_tokens": 9, "repetition_penalty": 1.8},
        {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_transformers(family, options):
    inputs = BATCH if "repetition_penalty" not in options else {"input_ids": IDS[:1]}
    assert_same(family, inputs, eos_token_id=early_eos(family), **options, **EVERYTHING)


def test_a_prompt_is_computed_once():
    model, _ = pair("llama")
    model.runtime.reset_prefix_cache()
    before = model.runtime.stats.tokens_computed
    assert model.generate(IDS[:1], max_new_tokens=30, min_new_tokens=30).shape == (1, 35)
    assert model.runtime.stats.tokens_computed - before == 34


def test_samples_follow_the_scores_and_the_seed():
    model, reference = pair("llama")
    options = {"do_sample": True, "temperature": 0.6, "top_k": 6, "top_p": 0.8, "max_new_tokens": 1}
    wanted = reference.generate(IDS[:1], **options, **EVERYTHING).scores[0][0].softmax(-1)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(model.generate(IDS[:1], num_return_sequences=600, **options)[:, -1])
    assert torch.equal(*draws)
    shares = draws[0].bincount(minlength=len(wanted)) / 600
    assert torch.equal(shares > 0, wanted > 0)
    assert (shares - wanted).abs().max() < 0.06


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.heard = []

    def put(self, value):
        self.heard.append(value.tolist())

    def end(self):
        self.heard.append("end")


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_streamers_and_stopping_criteria_see_every_token(family):
    def each_row_at_its_length(ids, scores, **kwargs):
        return ids.shape[1] >= torch.tensor([9, 27, 40])

    options = {"max_new_tokens": 45, "min_new_tokens": 20}
    streamers = [Recorder(), Recorder()]
    ours, theirs = (
        model.generate(
            **BATCH, **options, streamer=each, stopping_criteria=[each_row_at_its_length]
        )
        for model, each in zip(pair(family), streamers, strict=True)
    )
    assert ours.tolist() == theirs.tolist()
    assert streamers[0].heard == streamers[1].heard


def test_stop_strings():
    model, reference = pair("llama")
    tokenizer = model.runtime.tokenizer
    greedy = reference.generate(**BATCH, max_new_tokens=12)
    stop = next(filter(str.isascii, map(tokenizer.decode, greedy[0, 6:])))
    options = {"max_new_tokens": 12, "stop_strings": [stop], "tokenizer": tokenizer}
    stopped = assert_same("llama", **options, return_dict_in_generate=True, output_logits=True)
    assert stopped.sequences.tolist() != greedy.tolist()


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 3, "num_return_sequences": 2}, "beam search"),
        ({"no_repeat_ngram_size": 1}, "NoRepeatNGram"),
        ({"logits_processor": [transformers.TopKLogitsWarper(4, filter_value=9.0)]}, "TopK"),
    ],
)
def test_other_options_run_in_the_loop_of_transformers(family, options, cause):
    with pytest.warns(UserWarning, match=cause):
        assert_same(family, max_new_tokens=5, **options, **EVERYTHING)


def test_t5_continues_a_decoder_prompt():
    prompt = torch.tensor([[7, 11, 12]] * 3)
    with pytest.warns(UserWarning, match="prompt for the decoder"):
        assert_same("t5", decoder_input_ids=prompt, max_new_tokens=4, **EVERYTHING)


@pytest.mark.parametrize("options", [{}, {"suppress_tokens": [300]}])
def test_padding_on_the_right_changes_nothing(options):
    model, reference = pair("gpt2")
    ids, options = torch.tensor([[5, 9, 41, 0, 0]]), options | {"max_new_tokens": 5}
    with warnings.catch_warnings(action="ignore"):
        ours = model.generate(ids, attention_mask=(ids != 0).long(), **options)
    assert ours[0, 5:].tolist() == reference.generate(ids[:, :3], **options)[0, 3:].tolist()


def test_the_generation_config_of_the_checkpoint_applies(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    transformers.GenerationConfig(max_new_tokens=7, repetition_penalty=3.0).save_pretrained(folder)
    ours = LogitpackModel(logitpack.load(folder)).generate(IDS[:1])
    assert ours.shape == (1, 12)
    assert ours.tolist() == reference_model(folder).generate(IDS[:1]).tolist()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"generation_config": transformers.GenerationConfig(penalty_alpha=0.5)}, "penalty_alpha"),
        ({"max_new_tokens": 92}, "exceed max_length=96"),
        ({"attention_mask": torch.zeros_like(IDS)}, "no tokens"),
        ({"input_ids": IDS[0]}, "input_ids must have shape"),
        ({"input_ids": "hello"}, "must be a tensor"),
        ({"attention_mask": torch.ones(len(IDS), 2)}, "attention_mask must have shape"),
        ({"generation_config": {"top_k": 1}}, "GenerationConfig"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": "3"}, "cannot use these options"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"top_q": 1}, "top_q"),
    ],
)
def test_what_cannot_be_honoured_is_named(options, named):
    with pytest.raises(logitpack.InputError, match=named):
        pair("llama")[0].generate(**BATCH | options)


def test_an_error_in_the_callers_own_code_keeps_its_type():
    def criterion(*_, **__):
        raise TypeError("mine")

    with pytest.raises(TypeError, match="mine"):
        pair("llama")[0].generate(IDS[:1], max_new_tokens=2, stopping_criteria=[criterion])


def test_a_prompt_that_fills_max_length_can_get_one_more_token():
    ours, theirs = (m.generate(torch.arange(3, 99)[None], max_new_tokens=1) for m in pair("gpt2"))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"no_repeat_ngram_size": 2}], ids=str)
def test_the_loop_of_transformers_computes_each_token_once(family, options):
    model, _ = pair(family)
    model.runtime.reset_prefix_cache()
    before = model.runtime.stats.tokens_computed
    with pytest.warns(UserWarning, match="loop runs instead"):
        model.generate(**BATCH, max_new_tokens=20, min_new_tokens=20, **options)
    sequences = len(IDS) * options.get("num_beams", 1)
    assert model.runtime.stats.tokens_computed - before <= IDS.numel() + sequences * 20


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_stopping_criteria_end_the_work_at_once(family):
    def after_eight(ids, scores):
        return torch.full((len(ids),), ids.shape[1] >= 8)

    model, _ = pair(family)
    before = model.runtime.stats.tokens_computed
    assert model.generate(**BATCH, max_new_tokens=60, stopping_criteria=[after_eight]).shape[1] == 8
    assert model.runtime.stats.tokens_computed - before <= IDS.numel() + len(IDS) * 8
