"""`embed` with encoders, against sentence-transformers on folders that it saves."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import logitpack
from logitpack.engine.client import Submission
from tests.api.test_embedding_settings import embedding_folder, update_json
from tests.api.test_pooling import assert_close
from tests.support.configs import LIMIT
from tests.support.models import tiny_encoder
from tests.support.pooled import AWKWARD, LONG, add_modules, headless

library = pytest.importorskip("sentence_transformers")
modules = library.sentence_transformer.modules
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
CUT = {"truncate_to": LIMIT, "truncation_side": "right"}


def saved_folder(folder, *later, base=None, safe=True, **settings):
    """Saves an encoder with the modules `later`, and returns it as it then loads."""
    first = modules.Transformer(str(base or tiny_encoder("bert")), max_seq_length=40)
    model = library.SentenceTransformer(modules=[first, *later], **settings)
    model.save(str(folder), create_model_card=False, safe_serialization=safe)
    return library.SentenceTransformer(str(folder))


@pytest.mark.parametrize("mode", [*MODES, MODES[::-1], ("mean_sqrt_len_tokens", "mean")])
def test_each_pooling_with_and_without_its_prompt(mode, tmp_path):
    pooling = modules.Pooling(48, mode, include_prompt=False)
    reference = saved_folder(tmp_path, pooling, prompts={"query": "ask:"})
    with logitpack.load(tmp_path) as model:
        for name in (None, "query"):
            expected = reference.encode([*AWKWARD, LONG], prompt_name=name)
            assert_close(model.embed(AWKWARD, prompt_name=name), expected[:-1])
            assert_close(model.embed([LONG], prompt_name=name, **CUT), expected[-1:])


def test_the_old_layouts_flags_and_lower_casing(tmp_path):
    folder = add_modules(shutil.copytree(tiny_encoder("distilbert"), tmp_path / "model"))
    flags = ["lasttoken", "mean_sqrt_len_tokens", "max_tokens", "cls_token"]
    update_json(folder / "1_Pooling/config.json", **{f"pooling_mode_{f}": True for f in flags})
    update_json(folder / "sentence_bert_config.json", do_lower_case=True)
    (folder / "sentence_bert_config.json").rename(folder / "sentence_distilbert_config.json")
    texts = [*AWKWARD, "The CAT [SEP] Sat", "\N{GREEK CAPITAL LETTER SIGMA}" * 3]
    with logitpack.load(folder) as model:
        assert_close(model.embed(texts), library.SentenceTransformer(str(folder)).encode(texts))
        assert model.encode(["Cat"])[0].tolist() != model.encode(["cat"])[0].tolist()


@pytest.mark.parametrize(("name", "safe"), [("embeddinggemma", True), ("mpnet", False)])
def test_the_modules_after_the_pooling(name, safe, tmp_path):
    torch.manual_seed(0)
    norm = modules.LayerNorm(20)
    torch.nn.init.normal_(norm.norm.bias)
    later = [
        modules.Pooling(48, "mean"),
        modules.Dense(48, 64, bias=False, activation_function=None),
        modules.Dropout(0.5),
        modules.Dense(64, 20, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
        modules.Dense(20, 20, use_residual=True),
        modules.Normalize(),
    ]
    reference = saved_folder(tmp_path, *later, base=tiny_encoder(name), safe=safe, truncate_dim=12)
    with logitpack.load(tmp_path) as model:
        assert model.embedding_settings()["width"] == 12
        assert_close(model.embed(AWKWARD), reference.encode(AWKWARD))
        expected = reference.encode(AWKWARD, normalize_embeddings=True)
        assert_close(model.embed(AWKWARD, normalize=True), expected)
        reference[1] = modules.Pooling(48, "cls")
        assert_close(model.embed(AWKWARD, "cls"), reference.encode(AWKWARD))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("roberta", "ForMaskedLM"),
        ("modernbert", "Model"),
        ("bert", "ForSequenceClassification"),
    ],
)
def test_an_encoder_without_settings_gets_the_mean(name, head, tmp_path):
    folder = shutil.copytree(tiny_encoder(name, head), tmp_path / "model")
    update_json(folder / "tokenizer_config.json", model_max_length=32)
    reference, texts = library.SentenceTransformer(str(folder)), [*AWKWARD, LONG, LONG * 500]
    with logitpack.load(folder) as model:
        assert_close(model.embed(texts, truncate_to=LIMIT), reference.encode(texts))
        reference.tokenizer.truncation_side = "left"
        found = model.embed(texts, truncate_to=32, truncation_side="left")
        assert_close(found, reference.encode(texts))
        for text in texts[-2:]:
            remedy = 'request 1: .*pass truncate_to=32, truncation_side="right" to cut it as sent'
            with pytest.raises(logitpack.InputError, match=remedy):
                model.embed(["a", text])


def test_a_decoders_folder_repeats_a_special_token_that_the_text_spells(tmp_path):
    reference, texts = embedding_folder(tmp_path, "mean", adds="bos"), ["<s>a dog", ""]
    with logitpack.load(tmp_path) as model:
        assert_close(model.embed(texts), reference.encode(texts))


def test_only_one_state_of_each_input_reaches_the_host(monkeypatch):
    shapes, deliver = set(), Submission.deliver

    def watched(submission, outputs):
        shapes.update(each.values.hidden_states.shape for each in outputs)
        deliver(submission, outputs)

    monkeypatch.setattr(Submission, "deliver", watched)
    with logitpack.load(tiny_encoder("bert")) as model:
        for pooling in ("auto", "cls", "last"):
            model.embed(AWKWARD, pooling)
    assert shapes == {(1, 1, 48)}


def test_a_dense_modules_weights_identify_the_model(tmp_path):
    def identity(base, seed):
        torch.manual_seed(seed)
        folder = tmp_path / f"{Path(base).name}-{seed}"
        saved_folder(folder, modules.Pooling(48), modules.Dense(48, 8), base=base)
        state = torch.get_rng_state()
        with logitpack.load(folder) as model:
            assert torch.equal(torch.get_rng_state(), state)
            return model.fingerprint(), model.embedding_settings()

    first, again, other = (identity(tiny_encoder("bert"), seed) for seed in (0, 0, 1))
    assert first == again
    assert first[0] != other[0]
    # A decoder could score with such a folder before it could embed, so its fingerprint stays.
    decoder = headless()
    first, other = identity(decoder, 0), identity(decoder, 1)
    assert first[0] == other[0]
    assert first[1] != other[1]


def test_an_update_cannot_leave_the_old_settings_on_new_weights(tmp_path):
    dense, other = modules.Dense(48, 8), tiny_encoder("bert", seed=1)
    saved_folder(tmp_path / "first", modules.Pooling(48), dense)
    saved_folder(tmp_path / "retrained", modules.Pooling(48), modules.Dense(48, 8), base=other)
    reference = saved_folder(tmp_path / "frozen", modules.Pooling(48), dense, base=other)
    saved_folder(tmp_path / "cls", modules.Pooling(48, "cls"), dense)
    saved_folder(tmp_path / "asked", modules.Pooling(48), dense, prompts={"query": "ask:"})
    with logitpack.load(tmp_path / "first") as model:
        for name, what in [("retrained", "dense layers"), ("cls", "pooling"), ("asked", "prompts")]:
            with pytest.raises(logitpack.InputError, match=f"has other {what}"):
                model.update_weights(tmp_path / name)
        model.update_weights(tmp_path / "frozen")
        assert_close(model.embed(AWKWARD), reference.encode(AWKWARD))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_function": "my_package.Swish"}, "my_package.Swish"),
        ({"out_features": 9}, "weights in 2_Dense do not fit"),
        ({"module_input_name": "token_embeddings"}, "of token_embeddings"),
    ],
)
def test_a_dense_module_that_cannot_be_followed_is_refused(changes, message, tmp_path):
    saved_folder(tmp_path, modules.Pooling(48), modules.Dense(48, 8))
    update_json(tmp_path / "2_Dense/config.json", **changes)
    with logitpack.load(tmp_path) as model:
        with pytest.raises(logitpack.InputError, match=message):
            model.embed(["a"])
        assert np.isfinite(model.hidden_states(["a"])[0].numpy()).all()


def test_a_pooling_that_is_too_narrow_for_the_dense_module_is_refused(tmp_path):
    saved_folder(tmp_path, modules.Pooling(48, ("cls", "max")), modules.Dense(96, 8))
    refused = pytest.raises(logitpack.InputError, match="reads 96 numbers, but is given 48")
    with logitpack.load(tmp_path) as model, refused:
        model.embed(["a"], "mean")
