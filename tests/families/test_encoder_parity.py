"""Every encoder goes through the same checks, against transformers on one sequence at a time."""

import functools

import numpy as np
import pytest
import torch

import logitpack
from tests.families.checks import assert_close
from tests.support.configs import BIDIRECTIONAL, ENCODER_VARIANTS, ENCODERS, LIMIT, PAD, VOCAB
from tests.support.models import reference_encoder, tiny_encoder

# Packs of three segments take the short sequences, and a bucket that `load` adds takes the others.
PATHS = {
    "kernels": {"backend": "torch", "device": "cpu", "buckets": [128]},
    "no-kernels": {"backend": "torch", "device": "cpu", "buckets": [128]},
    "cuda": {"backend": "torch", "device": "cuda", "buckets": [128]},
    "xla-1": {"backend": "xla", "buckets": [(96, 32)]},
    "xla-2": {"backend": "xla", "buckets": [(2 * LIMIT, LIMIT)], "tp_degree": 2},
}
MASKED = [*ENCODERS, *ENCODER_VARIANTS]
# Compiling is most of the cost, so the cases whose graphs hold nothing new are marked as slow.
QUICK_ON_XLA = {"xla-1": {"mpnet"}, "xla-2": {"bert", "modernbert", *BIDIRECTIONAL}}


@functools.cache
def sequences():
    """Some share a start or are equal, one fills the model, and one holds the padding token."""
    random = np.random.default_rng(0)
    found = [random.integers(0, VOCAB, size).tolist() for size in (LIMIT, 41, 30, 17, 9, 9, 2, 1)]
    return [*found, found[2], found[2][:11], [0, VOCAB - 1, PAD, 7, PAD, PAD, 8]]


@functools.lru_cache(maxsize=4)
@torch.no_grad()
def expected(folder, head):
    reference = reference_encoder(folder, head)
    return [reference(torch.tensor([ids]), output_hidden_states=True) for ids in sequences()]


def load(folder, where, monkeypatch, **options):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if where == "no-kernels":
        monkeypatch.setenv("LOGITPACK_KERNELS", "none")
    return logitpack.load(folder, dtype="float32", **PATHS[where], **options)


def cases(names):
    for name in names:
        for where in PATHS:
            is_slow = name not in QUICK_ON_XLA.get(where, names)
            yield pytest.param(name, where, marks=[pytest.mark.slow] if is_slow else [])


def check_states(model, outputs, last):
    before = model.stats.tokens_computed
    for found, states in zip(model.hidden_states(sequences()), last, strict=True):
        assert_close(found, states)
    distinct = set(map(tuple, sequences()))
    assert model.stats.tokens_computed - before == sum(map(len, distinct))
    assert_close(model.embed(sequences(), pooling="mean"), [states.mean(0) for states in last])
    for ids, states in list(zip(sequences(), last, strict=True))[3:6]:  # Alone, they do not change.
        assert_close(model.hidden_states([ids])[0], states)
    if model.backend == "torch" or model.config["model_type"] == "bert":
        inner = model.hidden_states(sequences(), layers=[0, 1])
        for found, each in zip(inner, outputs, strict=True):
            assert_close(found, torch.cat(each.hidden_states[:2]))


@pytest.mark.parametrize(("name", "where"), list(cases(MASKED)))
def test_masked_language_model(name, where, monkeypatch):
    folder = tiny_encoder(name, "ForMaskedLM")
    outputs = expected(folder, "ForMaskedLM")
    last = [each.last_hidden_state[0] for each in expected(folder, "Model")]
    with load(folder, where, monkeypatch) as model:
        assert (model.max_length, model.info["tasks"]) == (LIMIT, ["score", "embed"])
        for logits, each in zip(model.logits(sequences()), outputs, strict=True):
            assert_close(logits, each.logits[0])
        check_states(model, outputs, last)


@pytest.mark.parametrize(
    ("name", "where"), [*cases(BIDIRECTIONAL), *((name, "kernels") for name in ENCODERS)]
)
def test_no_head(name, where, monkeypatch):
    folder = tiny_encoder(name)
    outputs = expected(folder, "Model")
    with load(folder, where, monkeypatch) as model:
        assert model.info["tasks"] == ["embed"]
        check_states(model, outputs, [each.last_hidden_state[0] for each in outputs])


@pytest.mark.parametrize("name", [*MASKED, "embeddinggemma"])
@pytest.mark.parametrize(
    "where", ["kernels", "cuda", pytest.param("xla-2", marks=pytest.mark.slow)]
)
def test_classifier(name, where, monkeypatch):
    """The inputs are ids, and then pairs of texts, which have token types in BERT."""
    head = "ForSequenceClassification"
    folder = tiny_encoder(name, head, num_labels=3)
    pairs = [("the cat", "sat on the mat"), ("hello", "world"), ("the cat", "ran in the rain")]
    with load(folder, where, monkeypatch) as model:
        assert model.info["tasks"] == ["classify", "embed"]
        found = model.classify([*sequences(), *pairs])
        encoded = [model.tokenizer(*pair, return_tensors="pt") for pair in pairs]
    of_pairs = [reference_encoder(folder, head)(**each) for each in encoded]
    assert_close(found, [each.logits[0].detach() for each in [*expected(folder, head), *of_pairs]])
