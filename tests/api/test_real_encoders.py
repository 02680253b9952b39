"""Published encoders, against sentence-transformers and transformers."""

import functools
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

import logitpack
from tests.support.pooled import AWKWARD

library = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.hub
PASSAGE, LONG = topics["assert"][:400], topics["naming"]
TEXTS = [*AWKWARD, "<pad>Caf\u00e9 \u65e5\u672c\u8a9e \U0001f642<mask><pad>", PASSAGE, LONG]
PAIRS = [
    *zip(AWKWARD, AWKWARD[3:] + AWKWARD[:3], strict=True),
    ("What does assert do?", PASSAGE),
    ("What is a scope?", LONG),
    (LONG * 2, LONG),
]
CUT = {"truncate_to": 512, "truncation_side": "right"}
TORCH = {"backend": "torch", "device": "cpu"}
XLA = {"backend": "xla", "tp_degree": 2, "dtype": "float32", "buckets": [512], "max_length": 512}
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@functools.cache
def embedded(name):
    return library.SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (MINILM, TORCH),
        slow(MINILM, XLA),
        slow(E5, TORCH),
        slow(E5, XLA),
        slow("sentence-transformers/all-mpnet-base-v2", TORCH),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", TORCH),
    ],
)
def test_embeddings(name, options):
    with logitpack.load(name, **options) as model:
        assert_close(model.embed(TEXTS, **CUT), embedded(name))
        with pytest.raises(logitpack.InputError, match="truncate_to"):
            model.embed([LONG])


@pytest.mark.parametrize("options", [TORCH, slow(XLA)])
def test_reranking(options):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = library.CrossEncoder(name, device="cpu").predict(PAIRS, batch_size=2)
    with logitpack.load(name, **options) as model:
        assert_close(model.classify(PAIRS, activation=True, **CUT)[:, 0], expected)


@pytest.mark.slow
@torch.no_grad()
def test_classifying():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    with logitpack.load(name, **TORCH) as model:
        batches = [model.tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
        assert model.labels == ["NEGATIVE", "POSITIVE"]
        assert_close(model.classify(TEXTS, **CUT), [reference(**b).logits[0] for b in batches])
