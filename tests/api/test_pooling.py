"""`classify` and `embed`, against transformers and sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import logitpack
from logitpack.api import pool
from logitpack.cli import build_app
from tests.serving.support import serve_thread
from tests.support.models import tiny_checkpoint
from tests.support.pooled import CHAT, TEXTS, add_modules, classifier, headless, reference_classes

XLA = {"backend": "xla", "tp_degree": 2, "buckets": [16], "max_length": 48}
INPUTS = [*TEXTS, CHAT, [5, 6, 0, 7, 0, 0], [0, 0]]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def run(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("family", "adds", "options"),
    [("llama", "bos", XLA), ("gpt2", "eos", {}), ("gptj", None, {}), ("gemma2", "bos", {})],
)
def test_classifiers_match_transformers(family, adds, options):
    reference, folder = classifier(family, adds=adds)
    with logitpack.load(folder, **options) as model:
        assert model.labels == ["bad", "fair", "good"]
        logits = model.classify(INPUTS)
        assert model.classify([]).shape == (0, 3)
    assert logits.dtype == np.float32
    assert_close(logits, [reference_classes(reference, folder, each) for each in INPUTS])


def test_updates_and_fingerprints_cover_the_classifier():
    (first, folder), (other, other_folder) = classifier(), classifier(seed=1)
    with logitpack.load(folder) as model:
        before, fingerprint = model.classify(TEXTS), model.fingerprint()
        model.update_weights({"score.weight": 2 * first.score.weight})
        assert_close(model.classify(TEXTS), 2 * before)
        assert model.fingerprint() != fingerprint
        model.update_weights(other_folder)
        assert_close(model.classify(TEXTS), [reference_classes(other, folder, t) for t in TEXTS])
        with pytest.raises(logitpack.InputError, match="labels differ"):
            model.update_weights(tiny_checkpoint("llama"))
    with logitpack.from_transformers(first) as model:
        assert_close(model.classify([[4, 5]])[0], reference_classes(first, folder, [4, 5]))


def test_a_missing_head_is_named():
    for folder in (classifier()[1], headless()):
        with logitpack.load(folder) as model:
            model.warm_up(generate=True)
            for call in (model.generate, model.logits, model.score_documents):
                with pytest.raises(logitpack.InputError, match="no language-model head"):
                    call(["a cat"])
    with logitpack.load(tiny_checkpoint("llama")) as model:
        assert model.labels is None
        with pytest.raises(logitpack.InputError, match="ForSequenceClassification"):
            model.classify(["a"])
        with pytest.raises(logitpack.InputError, match="no language-model head"):
            model.update_weights(folder)


@pytest.mark.parametrize("options", [{}, XLA])
def test_plain_pooling_matches_transformers(options, monkeypatch):
    monkeypatch.setattr(pool, "_BATCH_NUMBERS", 500)  # The means take several calls.
    folder = headless()
    reference = transformers.AutoModel.from_pretrained(folder)
    with logitpack.load(folder, **options) as model, torch.no_grad():
        states = [reference(**model.tokenizer(t, return_tensors="pt"))[0][0] for t in TEXTS]
        assert_close(model.embed(TEXTS), [each[-1] for each in states])
        means = torch.stack([each.mean(0) for each in states])
        assert_close(model.embed(TEXTS, "mean", True), torch.nn.functional.normalize(means))
        with pytest.raises(logitpack.InputError, match=r"request 1: .* max_length"):
            model.embed([[1], [1] * (model.max_length + 1)])


@pytest.mark.parametrize(
    ("mode", "after", "settings"),
    [
        ("mean_tokens", [], {}),
        ("weightedmean_tokens", [], {"prompts": {"q": "ask: "}, "default_prompt_name": "q"}),
        ("lasttoken", ["Normalize"], {}),
        ("cls_token", [], {}),
        ("max_tokens", ["Normalize"], {"truncate_dim": 8}),
    ],
)
def test_saved_pooling_matches_sentence_transformers(mode, after, settings, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    folder = add_modules(Path(headless(chats=not settings)), mode, after, **settings)
    library.SentenceTransformer(str(folder)).save(str(tmp_path), create_model_card=False)
    for each in (folder, tmp_path):  # The second has the files of the installed version.
        with logitpack.load(each) as model:
            assert_close(model.embed(TEXTS), library.SentenceTransformer(str(each)).encode(TEXTS))


def test_a_new_sentence_transformer_with_a_chat_template(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    reference = library.SentenceTransformer(headless(chats=True))
    reference.save(str(tmp_path), create_model_card=False)
    with logitpack.load(tmp_path) as model:
        assert_close(model.embed(TEXTS), reference.encode(TEXTS))


@pytest.mark.parametrize(
    ("modules", "named"), [({"after": ["LSTM"]}, "LSTM"), ({"mode": "median"}, "median")]
)
def test_other_modules_are_refused_by_name(modules, named):
    with logitpack.load(add_modules(Path(headless()), **modules)) as model:
        with pytest.raises(logitpack.InputError, match=named):
            model.embed(TEXTS)
        assert model.embed(TEXTS, "last").shape == (3, 48)


def test_the_routes_and_the_command_follow_the_checkpoint(tmp_path):
    folder = add_modules(Path(headless()))
    with logitpack.load(folder) as model, serve_thread(model) as server:
        expected = model.embed(TEXTS)
        assert_close([each["array"] for each in server.choices("/embed", prompt=TEXTS)], expected)
        data = server.ask("/v1/embeddings", {"input": TEXTS})[1]["data"]
        assert_close([each["embedding"] for each in data], model.embed(TEXTS, normalize=True))
        status, reply = server.ask("/v1/completions", {"prompt": "a"})
        assert (status, "no language-model head" in reply["error"]["message"]) == (400, True)
    (tmp_path / "in.csv").write_text("\n".join(["text", *TEXTS]))
    run("embed", folder, tmp_path / "in.csv", "-o", tmp_path / "out.parquet")
    rows = pytest.importorskip("pyarrow.parquet").read_table(tmp_path / "out.parquet").to_pylist()
    assert_close([row["embedding"]["vector"] for row in rows], expected)


@pytest.mark.parametrize("labels", [("reward",), ("bad", "fair", "good")])
def test_score_gives_a_classifiers_logits(labels, tmp_path):
    reference, folder = classifier(labels=labels)
    other = [{"role": "assistant", "content": "ran"}]
    rows = [
        {"messages": CHAT},
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": other},
        {"context": "the cat", "choices": [" sat", " ran"]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("score", folder, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    chat, pair, choice = (json.loads(line)["score"] for line in lines)
    found = [chat, pair["chosen"], pair["rejected"], *choice["choices"]]
    inputs = [CHAT, CHAT, CHAT[:1] + other, "the cat sat", "the cat ran"]
    expected = np.array([reference_classes(reference, folder, each) for each in inputs])
    assert_close([each.get("logits") or [each["reward"]] for each in found], expected)
    if len(labels) == 1:
        assert_close(pair["margin"], expected[1, 0] - expected[2, 0])
        assert choice["best"] == expected[3:].argmax()
    else:
        assert chat["label"] == labels[expected[0].argmax()]
