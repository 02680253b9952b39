"""A SEQ_CLS adapter makes a classifier of a language model, as it does in PEFT."""

import json

import peft
import pytest
import torch
import transformers

import logitpack
from logitpack.loading import plan
from tests.checkpoints.support import copied, disturbed, load, rewrite, saved_over, trained
from tests.families.checks import assert_close
from tests.jobs.support import run
from tests.support.configs import VOCAB
from tests.support.models import tiny_checkpoint, tiny_model, tiny_tokenizer
from tests.support.pooled import classifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

INPUTS = [[5, 9, 200, 17], [5, 9, 0, 0], [5, 9, 2]]  # Ids 0 and 2 serve as padding.


def tuned(base, labels=3, seed=1, vocab=None, **settings):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    if vocab:
        model.resize_token_embeddings(vocab)
    settings = {"task_type": "SEQ_CLS", "target_modules": "all-linear"} | settings
    return disturbed(peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)), seed)


@torch.no_grad()
def assert_classifies_as(model, reference):
    expected = [reference(torch.tensor([ids]), use_cache=False).logits[0] for ids in INPUTS]
    assert_close(model.classify(INPUTS), torch.stack(expected))


@pytest.mark.parametrize(
    ("family", "labels", "overrides"),
    [
        ("llama", 1, {"pad_token_id": 0}),
        ("llama", 3, {"pad_token_id": None}),
        ("llama", 2, {"pad_token_id": 2, "tie_word_embeddings": True}),
        ("gpt2", 1, {}),
        ("gptj", 2, {}),
        ("opt", 2, {}),
        ("gemma3", 2, {}),
    ],
)
def test_matches_peft(tmp_path, family, labels, overrides):
    base = tiny_checkpoint(family, **overrides)
    live = tuned(base, labels)
    saved_over(base, tmp_path, live)
    auto = peft.AutoPeftModelForSequenceClassification
    reference = auto.from_pretrained(tmp_path, num_labels=labels)
    for model in [
        load(base, adapter=tmp_path),
        load(tmp_path),
        logitpack.from_transformers(live, backend="torch"),
        logitpack.from_transformers(
            tiny_model(family, **overrides), adapter=tmp_path, backend="torch"
        ),
    ]:
        assert_classifies_as(model, reference)
        assert model.labels == list(reference.config.id2label.values())
        with pytest.raises(logitpack.InputError, match="head is the adapter's"):
            model.remove_adapter()
    assert plan(tmp_path, backend="torch").architecture.vocab == VOCAB


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_base_that_stores_one_of_the_head_and_the_embedding(tmp_path, absent):
    tied = absent != "lm_head.weight"
    base = copied("llama", tmp_path / "base", tie_word_embeddings=tied)
    reference = tuned(base)

    def without(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        return {name: each for name, each in tensors.items() if name != absent}

    rewrite(base / "model.safetensors", without)
    assert_classifies_as(load(base, adapter=saved_over(base, tmp_path, reference)), reference)


def test_with_added_tokens_or_without_a_task(tmp_path):
    base = tiny_checkpoint("llama")
    for settings in {"vocab": VOCAB + 3}, {"task_type": None, "modules_to_save": ["score"]}:
        reference = tuned(base, **settings)
        saved_over(base, tmp_path, reference, save_embedding_layers=True)
        assert_classifies_as(load(base, adapter=tmp_path), reference)


def test_a_classifier_keeps_its_labels_and_can_be_gone_back_to(tmp_path):
    original, base = classifier()
    reference = tuned(base)
    saved_over(base, tmp_path, reference)
    for model in load(tmp_path), logitpack.from_transformers(reference, backend="torch"):
        assert model.labels == ["bad", "fair", "good"]
        with model.disable_adapter():
            assert_classifies_as(model, original)
        assert_classifies_as(model, reference)


def test_updates(tmp_path):
    base = tiny_checkpoint("llama")
    first, second, third = (tuned(base, seed=seed) for seed in (1, 2, 3))
    model = load(saved_over(base, tmp_path / "first", first))
    model.update_weights(saved_over(base, tmp_path / "second", second))
    assert_classifies_as(model, second)
    assert model.fingerprint() == load(tmp_path / "second").fingerprint()
    model.update_weights(peft.get_peft_model_state_dict(third))
    assert_classifies_as(model, third)
    model.update_weights(second.state_dict())
    assert_classifies_as(model, second)
    with pytest.raises(logitpack.InputError, match="head is the adapter's"):
        model.remove_adapter()
    model.update_weights(saved_over(base, copied("llama", tmp_path / "both"), first))
    assert_classifies_as(model, first)
    for target, reference, message in [
        (model, trained("llama"), "neither the adapter nor its base model has a classifier's head"),
        (model, tuned(base, labels=2), "score.weight has shape"),
        (load(base), first, "makes a classifier of this model"),
    ]:
        with pytest.raises(logitpack.InputError, match=message):
            target.update_weights(saved_over(base, tmp_path / "bad", reference))
    with pytest.raises(logitpack.InputError, match="head is the adapter's"):
        model.remove_adapter()


def test_an_adapter_that_was_saved_without_its_head(tmp_path):
    saved_over(tiny_checkpoint("llama"), tmp_path, tuned(tiny_checkpoint("llama")))
    rewrite(
        tmp_path / "adapter_model.safetensors",
        lambda old: {name: each for name, each in old.items() if "score" not in name},
    )
    with pytest.raises(logitpack.InputError, match="has a classifier's head"):
        load(tmp_path)


def test_the_command_gives_rewards(tmp_path):
    base, rows, output = tiny_checkpoint("llama"), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    reference = tuned(base, labels=1)
    rows.write_text(json.dumps({"text": "the cat"}))
    adapter = saved_over(base, tmp_path / "adapter", reference)
    assert run("score", base, rows, "-o", output, "--adapter", adapter).error is None
    expected = reference(torch.tensor([tiny_tokenizer()("the cat")["input_ids"]])).logits.item()
    assert json.loads(output.read_text())["score"]["reward"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_head_reads_the_token_that_it_was_trained_on(tmp_path, family):
    base, tokenizer = tiny_checkpoint(family), tiny_tokenizer()
    live = tuned(base, 1)
    plain = saved_over(base, tmp_path / "plain", live)
    # TRL's RewardTrainer does this for a tokenizer that has no padding token of its own.
    tokenizer.pad_token = tokenizer.eos_token
    live.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    folder = saved_over(base, tmp_path / "trained", live)
    tokenizer.save_pretrained(folder)
    in_memory = logitpack.from_transformers(tiny_model(family), adapter=folder, backend="torch")
    for model in (load(folder), load(base, adapter=folder, tokenizer=base), in_memory):
        assert_classifies_as(model, live)
    with pytest.raises(logitpack.InputError, match="another padding token"):
        load(plain).update_weights(folder)


def test_a_config_without_a_padding_id_has_its_family_s(tmp_path):
    base = copied("gemma3", tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["text_config"].pop("pad_token_id", None)
    (base / "config.json").write_text(json.dumps(config))
    live = tuned(base, 2)
    assert live.config.text_config.pad_token_id == 0
    assert_classifies_as(load(saved_over(base, tmp_path / "adapter", live)), live)
