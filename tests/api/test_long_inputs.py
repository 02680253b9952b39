"""What may lose its start, and what a document starts from."""

import json
import shutil

import numpy as np
import pytest

import logitpack
from logitpack import InputError
from logitpack.text.inputs import Inputs
from logitpack.text.tokenizer import Tokenizer
from tests.support.chats import assistant, user
from tests.support.configs import BOS, EOS, LIMIT
from tests.support.models import reference_logprobs, tiny_checkpoint, tiny_tokenizer

LONG = [user("x" * LIMIT)]


def test_a_chat_is_never_cut(torch_model):
    for call in (
        lambda: torch_model.score([("a", " b"), (LONG, "b")]),
        lambda: torch_model.score([("a", " b"), (LONG, [assistant("b")])]),
        lambda: torch_model.generate(["a", LONG]),
        lambda: logitpack.compare(torch_model, torch_model, ["a", (LONG, "b")]),
    ):
        with pytest.raises(InputError, match=r"request 1: .*never cut.*can be no larger"):
            call()


def test_text_is_cut_only_at_the_models_limit_or_the_users(checkpoint, torch_model, monkeypatch):
    pair = "x" * 40, " cat"
    model = logitpack.load(checkpoint, max_length=20)
    with pytest.warns(UserWarning, match="lost the start"):
        assert model.score([pair])[0].truncated
    with pytest.warns(UserWarning, match="lost the start"):
        assert torch_model.score([("x" * 2 * LIMIT, " cat")])[0].truncated
    # This is a model whose default length is less than its positions, as on Inferentia2.
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 20)
    monkeypatch.setattr("logitpack.backends.sizing.total_memory", lambda _: 0)
    model = logitpack.load(checkpoint)
    for call in (
        lambda: model.score([pair]),
        lambda: model.generate([pair[0]], max_new_tokens=2),
        lambda: model.score_documents([[user(pair[0]), assistant("b")]]),
        lambda: model.surprisal([pair[0]]),
        lambda: model.surprisal([pair[0]], bow_correction=True),
        lambda: logitpack.compare(torch_model, model, [pair]),
    ):
        with pytest.raises(InputError, match=r"can read more.*--max-length"):
            call()
    assert len(model.score_documents([pair[0]])[0].token_ids) == 40


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 32, "factor": 3.0}


@pytest.mark.parametrize(
    ("family", "settings"), [("t5", {}), ("bloom", {}), ("llama", {"rope_scaling": LONGROPE})]
)
def test_a_model_that_could_read_more_than_its_default_refuses_to_cut(family, settings):
    model = logitpack.load(tiny_checkpoint(family, **settings))
    with pytest.raises(InputError, match=f"can read more.*--max-length {model.max_length}"):
        model.score([("x" * (model.max_length + 9), " cat")])


def test_every_token_of_a_long_chat_has_half_a_window_of_context(torch_model, checkpoint):
    chat = [each for n in range(9) for each in (user(f"the dog {n}"), assistant(f"ran {n}"))]
    with pytest.warns(UserWarning, match="lost the start"):
        (score,) = torch_model.score_documents([chat])
    ids = tiny_tokenizer().apply_chat_template(chat, return_dict=True)["input_ids"]
    assert len(ids) > 2 * LIMIT
    assert score.truncated
    inputs = Inputs(
        torch_model.vocab_size, Tokenizer(torch_model.tokenizer, None, False), None, LIMIT
    )
    (document,) = inputs.documents([chat])
    places, half = np.flatnonzero(document.scored) + 1, LIMIT // 2
    for place, found in zip(places.tolist(), score.token_logprobs, strict=True):
        stop = min(max(-(-place // half) * half, LIMIT), len(ids) - 1)
        context = ids[stop - LIMIT : place]
        assert len(context) >= min(place, half)
        assert found == pytest.approx(
            reference_logprobs(checkpoint, context, [ids[place]]), abs=1e-4
        )


@pytest.mark.parametrize(
    ("config", "template", "start"),
    [
        ({"bos_token_id": BOS}, "{{ '</s>' }}", BOS),
        ({"bos_token_id": None, "eos_token_id": [EOS, 0]}, "{{ '</s>' }}", 0),
        ({"bos_token_id": None, "eos_token_id": [EOS, 0]}, "{{ eos_token }}", 0),
        ({"bos_token_id": None, "eos_token_id": [0, EOS]}, None, EOS),
    ],
)
def test_a_document_does_not_start_from_the_end_of_a_turn(tmp_path, config, template, start):
    shutil.copytree(tiny_checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    path, tokenizer = tmp_path / "config.json", tiny_tokenizer()
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (tmp_path / "generation_config.json").unlink()
    tokenizer.bos_token, tokenizer.chat_template = None, template
    model = logitpack.load(tmp_path, tokenizer=tokenizer)
    expected = reference_logprobs(tiny_checkpoint("llama"), [start], tokenizer.encode("the cat"))
    for score in (*model.score_documents(["the cat"]), *model.score([("", "the cat")])):
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
