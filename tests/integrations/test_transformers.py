"""Calls of the transformers-shaped model, against transformers and under minicons."""

import functools

import pytest
import torch
import transformers

import logitpack
from logitpack.integrations.transformers import AutoModelForCausalLM, LogitpackModel
from tests.support.models import reference_model, reference_outputs, tiny_checkpoint

ROWS = [[5, 9, 33, 0, 8, 120, 7], [5, 9, 41], [200, 14, 15, 16, 17]]
TEXTS = ["the cat sat on the mat", "hello world", "dogs bark in the rain"]
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@functools.cache
def pair(family, **overrides):
    folder = tiny_checkpoint(family, **overrides)
    return AutoModelForCausalLM.from_pretrained(folder), reference_model(folder)


def batch(side):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    rows = list(map(torch.tensor, ROWS))
    return pad(rows), pad(list(map(torch.ones_like, rows)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("gpt2", {}), ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 20})],
)
def test_padded_rows_equal_the_rows_alone(family, overrides, side):
    model, reference = pair(family, **overrides)
    ids, mask = batch(side)
    output = model(ids, attention_mask=mask, output_hidden_states=True)
    for row, real in enumerate(mask.bool()):
        alone = reference_outputs(reference, ROWS[row])
        close(output.logits[row, real], alone.logits[0])
        for ours, theirs in zip(output.hidden_states, alone.hidden_states, strict=True):
            close(ours[row, real], theirs[0])


def test_loss_equals_that_of_transformers():
    model, reference = pair("llama")
    ids, mask = batch("right")
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, :3] = -100
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    close(model(**inputs).loss, reference(**inputs).loss)
    loss, logits = model(**inputs, return_dict=False)
    close(loss, reference(**inputs).loss)
    assert logits.shape == (*ids.shape, reference.config.vocab_size)


@pytest.mark.parametrize("side", ["left", "right"])
def test_loss_leaves_out_padding_that_the_labels_do_not_mark(side):
    model, reference = pair("llama")
    rows = [torch.tensor([row]) for row in ROWS]
    total = sum(reference(row, labels=row).loss * (row.numel() - 1) for row in rows)
    ids, mask = batch(side)
    close(model(ids, mask, labels=ids).loss, total / (mask.sum() - len(rows)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kept", [1, 2])
def test_logits_to_keep_and_the_usual_positions(side, kept):
    model, _ = pair("gpt2")
    ids, mask = batch(side)
    output = model(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(0), logits_to_keep=kept)
    close(output.logits, model(ids, mask).logits[:, -kept:])


def test_t5_takes_labels_or_decoder_ids():
    model, reference = pair("t5")
    ids, mask = batch("right")
    labels = torch.tensor([[4, 5, 6], [9, -100, -100], [7, 8, -100]])
    inputs = {"input_ids": ids, "attention_mask": mask, "output_hidden_states": True}
    ours, theirs = model(**inputs, labels=labels), reference(**inputs, labels=labels)
    close(ours.loss, theirs.loss)
    close(ours.logits, theirs.logits)
    close(ours.decoder_hidden_states, theirs.decoder_hidden_states)
    inputs |= {"decoder_input_ids": labels.clamp(0), "decoder_attention_mask": labels > 0}
    close(model(**inputs).logits[labels > 0], reference(**inputs).logits[labels > 0])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"inputs_embeds": torch.zeros(1, 3, 48)}, "inputs_embeds"),
        ({"past_key_values": ()}, "past_key_values"),
        ({"token_type_ids": torch.zeros(1, 3)}, "token_type_ids"),
        ({"position_ids": torch.tensor([[1, 2, 3]])}, "position_ids"),
        ({"decoder_input_ids": torch.tensor([[1]])}, "decoder_input_ids"),
        ({"decoder_attention_mask": torch.tensor([[0, 1]])}, "decoder_attention_mask"),
        ({"labels": torch.tensor([[1, 2]])}, "shape"),
        ({"labels": torch.tensor([[1, 2, 999]])}, "labels must be ids"),
        ({"labels": torch.tensor([[True, True, False]])}, "labels must be ids"),
        ({"input_ids": [[4, 5, 6]]}, "must be a tensor"),
        ({"input_ids": torch.tensor([4, 5, 6])}, "input_ids must have shape"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, "input_ids must have shape"),
        ({"attention_mask": "all"}, "attention_mask must be a tensor"),
        ({"attention_mask": [[1, 1]], "position_ids": [[0, 1, 2]]}, "attention_mask must have"),
        ({"position_ids": "abc"}, "position_ids must be"),
        ({"decoder_attention_mask": 1}, "decoder_attention_mask must have"),
    ],
)
def test_what_a_call_cannot_honour_is_named(options, named):
    with pytest.raises(logitpack.InputError, match=named):
        pair("gpt2")[0](**{"input_ids": torch.tensor([[4, 5, 6]])} | options)


def test_what_the_model_cannot_do_is_named(tmp_path):
    model, _ = pair("gpt2")
    with pytest.raises(logitpack.InputError, match="update_weights"):
        model.train()
    with pytest.raises(logitpack.InputError, match="update_weights"):
        model.load_state_dict({})
    with pytest.raises(logitpack.InputError, match="save_pretrained"):
        model.save_pretrained(tmp_path)
    with pytest.raises(logitpack.InputError, match="get_encoder"):
        pair("t5")[0].get_encoder()
    with pytest.raises(logitpack.InputError, match="other than BitsAndBytesConfig"):
        LogitpackModel.from_pretrained(tiny_checkpoint("gpt2"), quantization_config={"bits": 4})


@pytest.mark.skipif(transformers.__version__ < "5", reason="its config needs bitsandbytes itself")
def test_the_ways_to_ask_for_bitsandbytes_round_the_weights():
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    for options, kind in (
        ({"load_in_8bit": True}, "int8"),
        ({"quantization_config": config}, "int4"),
    ):
        model = LogitpackModel.from_pretrained(tiny_checkpoint("gpt2"), **options)
        assert model.runtime.info["quantization"] == kind


def test_from_pretrained_takes_the_keywords_of_both_libraries():
    options = {"torch_dtype": torch.bfloat16, "device_map": "auto", "max_length": 20}
    info = LogitpackModel.from_pretrained(tiny_checkpoint("gpt2"), **options).runtime.info
    assert (info["dtype"], info["max_length"]) == ("bfloat16", 20)


@pytest.mark.parametrize(
    "options",
    [
        {"device_map": "cpu", "attn_implementation": "sdpa", "local_files_only": True},
        {"device_map": {"": "cpu"}, "use_safetensors": True, "subfolder": "", "token": False},
        {"device_map": torch.device("cpu"), "use_cache": True, "pad_token_id": 5},
    ],
)
def test_harmless_keywords_give_what_transformers_gives(options):
    given = options | {"pretrained_model_name_or_path": tiny_checkpoint("gpt2")}
    ours = LogitpackModel.from_pretrained(**given)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(**given)
    ids = torch.tensor([[4, 5, 6]])
    close(ours(ids).logits, theirs(ids).logits)
    assert ours.config.pad_token_id == theirs.config.pad_token_id


def test_a_device_map_over_several_devices_is_refused():
    with pytest.raises(logitpack.InputError, match="several devices"):
        LogitpackModel.from_pretrained(tiny_checkpoint("gpt2"), device_map={"a": 0, "b": "cpu"})


def test_a_text_generation_pipeline_runs_on_it():
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("llama"))
    ours, theirs = (
        transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")(
            TEXTS, max_new_tokens=5, do_sample=False
        )
        for model in pair("llama")
    )
    assert ours == theirs


def scorers(kind, name, *models):
    scorer = getattr(pytest.importorskip("minicons.scorer"), kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained
    return [scorer(model, "cpu", tokenizer=tokenizer(name)) for model in models]


def test_minicons_gives_the_same_answers():
    ours, theirs = scorers("IncrementalLMScorer", tiny_checkpoint("llama"), *pair("llama"))
    for ask in [
        lambda scorer: scorer.sequence_score(TEXTS, bos_token=True),
        lambda scorer: scorer.conditional_score(TEXTS, ["then", "the dog", "and ran"]),
        lambda scorer: scorer.next_word_distribution(TEXTS),
        lambda scorer: scorer.fixed_label_score(TEXTS, ["cat", "the dog"]),
        lambda scorer: [
            [scores for _, *scores in text]
            for text in scorer.token_score(TEXTS, surprisal=True, base_two=True, rank=True)
        ],
    ]:
        close(ask(ours), ask(theirs))


@pytest.mark.filterwarnings("ignore:tokenizer is changed")
def test_minicons_scores_with_t5():
    ours, theirs = scorers("Seq2SeqScorer", tiny_checkpoint("t5"), *pair("t5"))
    answers = ["then", "the dog", "and ran"]
    close(ours.conditional_score(TEXTS, answers), theirs.conditional_score(TEXTS, answers))


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:tokenizer is changed")
def test_minicons_prefers_agreement_on_a_real_model():
    name = "distilbert/distilgpt2"
    models = LogitpackModel.from_pretrained(name), reference_model(name)
    texts = ["The keys to the cabinet are here.", "The keys to the cabinet am here.", "Go left!"]
    ours, theirs = (
        scorer.sequence_score(texts) for scorer in scorers("IncrementalLMScorer", name, *models)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[0] > ours[1]
