"""`classify` of pairs, against transformers and sentence-transformers' CrossEncoder."""

import asyncio
import shutil

import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack.jobs.tasks.scoring import Scoring
from tests.api.test_embedding_settings import update_json
from tests.api.test_pooling import assert_close
from tests.manual.pages import example
from tests.support.configs import LIMIT
from tests.support.models import tiny_encoder, tiny_model, tiny_tokenizer
from tests.support.pooled import AWKWARD, LONG, TEXTS, classifier, saved

library = pytest.importorskip("sentence_transformers")
HEAD = "ForSequenceClassification"
PAIRS = [*zip(AWKWARD, AWKWARD[3:] + AWKWARD[:3], strict=True), ["", ""], ("a", "b"), ("a", "b")]
LONG_PAIRS = [("a dog", LONG), (LONG, "a dog"), (LONG, LONG), (LONG * 7, LONG * 6)]
NO_ACTIVATION = {"activation_fn": torch.nn.Identity()}


def copied(source, tmp_path, **config):
    folder = shutil.copytree(source, tmp_path / "old")
    update_json(folder / "config.json", **config)
    update_json(folder / "tokenizer_config.json", model_max_length=48)
    return folder


def predicted(reference, pairs, **options):
    return reference.predict(pairs, **options).reshape(len(pairs), -1)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "modernbert-biased"])
def test_both_layouts_match_the_cross_encoder(name, tmp_path):
    old, new = copied(tiny_encoder(name, HEAD, num_labels=1), tmp_path), tmp_path / "new"
    settings = {"prompts": {"ask": "ask: ", "find": "the "}, "default_prompt_name": "ask"}
    reference = library.CrossEncoder(
        str(old), max_length=44, activation_fn=torch.nn.Tanh(), **settings
    )
    reference.save(str(new), create_model_card=False)
    for folder in (old, new):
        reference = library.CrossEncoder(str(folder))
        with logitpack.load(folder) as model:
            assert_close(model.classify(PAIRS), predicted(reference, PAIRS, **NO_ACTIVATION))
            found = model.classify(LONG_PAIRS, activation=True, truncate_to=LIMIT)
            assert_close(found, predicted(reference, LONG_PAIRS))
            remedy = f"request 1: .*pass truncate_to={reference.max_seq_length}, truncation_side"
            for pair in LONG_PAIRS:
                with pytest.raises(logitpack.InputError, match=remedy):
                    model.classify(["a", pair])
            if folder == new:
                found = model.classify(PAIRS, activation=True, prompt_name="find")
                assert_close(found, predicted(reference, PAIRS, prompt_name="find"))


@pytest.mark.parametrize("name", ["bert", "bidirectional-llama", "llama"])
@torch.no_grad()
def test_texts_and_pairs_in_one_call_match_transformers(name):
    folder = classifier(adds=None)[1] if name == "llama" else tiny_encoder(name, HEAD)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [*PAIRS[:3], *filter(None, AWKWARD), *PAIRS[-2:], LONG, LONG_PAIRS[2]]
    with logitpack.load(folder) as model:
        model.tokenizer.chat_template = None
        options = {"truncation": True, "max_length": 30, "return_tensors": "pt"}
        encoded = [model.tokenizer([each], **options) for each in inputs]
        found = asyncio.run(model.classify_async(inputs, truncate_to=30))
        assert_close(found, [reference(**each).logits[0] for each in encoded])
        ids = model.encode(inputs, "classify", truncate_to=30)
        assert [each.tolist() for each in ids] == [e["input_ids"][0].tolist() for e in encoded]


def test_a_pair_goes_through_a_template_even_where_no_modules_were_saved():
    _, folder = classifier(labels=("relevance",))
    reference, pairs = library.CrossEncoder(str(folder), max_length=48), [*PAIRS[:4], LONG_PAIRS[0]]
    with logitpack.load(folder) as model:
        found = model.classify(pairs, activation=True, truncate_to=48)
        assert_close(found, predicted(reference, pairs))
        model.tokenizer.chat_template = "{{ messages[0].content }}"
        with pytest.raises(logitpack.InputError, match="the template drops one"):
            model.classify(pairs)


def test_a_decoders_first_token_is_not_pooled():
    with pytest.raises(logitpack.InputError, match="sees none of the text"):
        logitpack.load(classifier()[1]).embed(["a"], pooling="cls")


def test_a_pairs_ids_are_refused_only_if_they_lose_its_token_types(tmp_path):
    with logitpack.load(tiny_encoder("bert", HEAD)) as model:
        assert_close(model.classify(model.encode(TEXTS, "classify")), model.classify(TEXTS))
        with pytest.raises(logitpack.InputError, match=r"request 1: .*the two texts"):
            model.classify(model.encode(["a", ("a", "b")], "classify"))
    # This tokenizer passes no types, though the model has a table of them.
    folder = copied(tiny_encoder("bert", HEAD), tmp_path)
    update_json(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    with logitpack.load(folder) as model:
        expected = library.CrossEncoder(str(folder)).predict(PAIRS)
        assert_close(model.classify(PAIRS), expected)
        assert_close(model.classify(model.encode(PAIRS, "classify")), expected)


IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
TANH = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}


@pytest.mark.parametrize(
    ("labels", "config", "activation"),
    [
        (1, {}, torch.sigmoid),
        (3, {}, torch.nn.Softmax(-1)),
        (1, IDENTITY, torch.nn.Identity()),
        (1, IDENTITY | TANH, torch.tanh),
        (1, TANH | {"problem_type": "regression"}, torch.nn.Identity()),
        (3, TANH | {"problem_type": "multi_label_classification"}, torch.sigmoid),
        (3, TANH | {"problem_type": "single_label_classification"}, torch.nn.Softmax(-1)),
    ],
)
def test_the_activation_comes_from_the_config(labels, config, activation, tmp_path):
    with logitpack.load(
        copied(tiny_encoder("bert", HEAD, num_labels=labels), tmp_path, **config)
    ) as model:
        expected = activation(torch.from_numpy(model.classify(PAIRS)))
        assert_close(model.classify(PAIRS, activation=True), expected)


def test_what_a_cross_encoder_needs_and_logitpack_lacks_is_refused(tmp_path):
    named = {"sentence_transformers": {"activation_fn": "my_package.Squash"}}
    folder = copied(tiny_encoder("bert", HEAD), tmp_path, **named)
    with logitpack.load(folder) as model:
        assert model.classify(PAIRS).shape == (len(PAIRS), 2)
        with pytest.raises(logitpack.InputError, match="Squash"):
            model.classify(PAIRS, activation=True)
    library.CrossEncoder(str(folder)).save(str(tmp_path), create_model_card=False)
    update_json(tmp_path / "sentence_bert_config.json", processing_kwargs={"text": {"stride": 1}})
    refused = pytest.raises(logitpack.InputError, match="processing_kwargs")
    with logitpack.load(tmp_path) as model, refused:
        model.classify(PAIRS)
    (tmp_path / "config_sentence_transformers.json").write_text("{")
    refused = pytest.raises(logitpack.InputError, match="not valid JSON")
    with logitpack.load(tmp_path) as model, refused:
        model.classify(PAIRS)


def test_a_cross_encoder_whose_head_is_its_modules(tmp_path):
    modules = library.sentence_transformer.modules
    reference = library.CrossEncoder(
        modules=[
            modules.Transformer(str(tiny_encoder("bert"))),
            modules.Pooling(48, "cls"),
            modules.Dense(48, 16, bias=False, activation_function=torch.nn.GELU()),
            modules.LayerNorm(16),
            modules.Dense(16, 1, activation_function=None, module_output_name="scores"),
        ]
    )
    reference.save(str(tmp_path), create_model_card=False)
    with logitpack.load(tmp_path) as model:
        assert (model.labels, "classify" in model.info["tasks"]) == (["LABEL_0"], True)
        assert_close(model.classify(PAIRS, activation=True), predicted(reference, PAIRS))


@pytest.mark.parametrize("source", [lambda: tiny_encoder("bert", HEAD), lambda: classifier()[1]])
def test_a_cross_encoders_prompt_is_in_its_fingerprint(source, tmp_path):
    settings = {"prompts": {"a": "ask: "}, "default_prompt_name": "a"}
    library.CrossEncoder(str(source()), **settings).save(str(tmp_path), create_model_card=False)
    with logitpack.load(tmp_path) as model:
        before = model.fingerprint()
    update_json(tmp_path / "config_sentence_transformers.json", prompts={"a": "find: "})
    with logitpack.load(tmp_path) as model:
        assert model.fingerprint() != before


PAIR_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}\n{% endfor %}"
    "</s>the answer:"
)


@pytest.mark.parametrize(("template", "false_id"), [(PAIR_TEMPLATE, 9), (None, None)])
def test_a_language_model_that_is_saved_as_a_cross_encoder(template, false_id, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    first = library.base.modules.Transformer(
        saved(tiny_model("qwen3"), tokenizer), transformer_task="text-generation", max_seq_length=80
    )
    reference = library.CrossEncoder(
        modules=[first, library.cross_encoder.modules.LogitScore(7, false_id)],
        prompts={"ask": "the cat? "},
        default_prompt_name="ask",
    )
    reference.save(str(tmp_path), create_model_card=False)
    pairs = PAIRS + LONG_PAIRS
    with logitpack.load(tmp_path) as model:
        found = model.classify(pairs, truncate_to=LIMIT)
        assert_close(found, predicted(reference, pairs, batch_size=1, **NO_ACTIVATION))
        assert_close(model.classify(PAIRS, activation=True), predicted(reference, PAIRS))
        assert np.isfinite(model.score([("the", " cat")])[0].logprob)
        fingerprint, job = model.fingerprint(), Scoring(reranks=True).for_model(model).settings()
        if template:
            model.tokenizer.chat_template = "{{ messages[0].content }}{{ messages[1].content }}"
            with pytest.raises(logitpack.InputError, match="the template drops one"):
                model.classify(PAIRS)
    # Jobs that score text with it can resume, but those that rerank with another prompt cannot.
    update_json(tmp_path / "config_sentence_transformers.json", prompts={"ask": "a dog? "})
    with logitpack.load(tmp_path) as model:
        assert Scoring(reranks=True).for_model(model).settings() != job
        assert model.fingerprint() == fingerprint


@torch.no_grad()
def test_the_manuals_recipe_for_qwen3_reranker_gives_the_model_cards_scores(monkeypatch):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    reference = tiny_model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=512)
    folder, load = saved(reference, tokenizer), logitpack.load
    monkeypatch.setattr(logitpack, "load", lambda name: load(folder))
    names = {"logitpack": logitpack, "query": "a dog?", "passages": TEXTS}
    exec(example("docs/encoders.md", "Qwen3-Reranker"), names)
    expected = []
    for text in names["texts"]:
        # The card tokenises the three parts apart, and takes a softmax over two logits.
        ids = [i for part in (names["start"], text, names["end"]) for i in tokenizer.encode(part)]
        logits = reference(torch.tensor([ids])).logits[0, -1]
        expected.append(logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])
    assert_close(names["scores"], expected)


def test_one_bare_pair_is_not_taken_for_two_texts():
    with logitpack.load(tiny_encoder("bert", HEAD, num_labels=1)) as model:
        assert model.classify(["a dog", "the cat"]).shape == (2, 1)
        with pytest.raises(logitpack.InputError, match=r"write \[\(query, document\)\]"):
            model.classify(("a dog", "the cat"))


def test_a_cross_encoder_in_memory_must_be_saved_first():
    reference = library.CrossEncoder(str(tiny_encoder("bert", HEAD, num_labels=1)))
    with pytest.raises(logitpack.InputError, match="save it to a folder"):
        logitpack.from_transformers(reference)
