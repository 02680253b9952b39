"""Tiny classifiers and embedding models, saved by transformers."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.models import tiny_encoder, tiny_model, tiny_tokenizer

TEXTS = ["the cat sat on the mat", "a dog", "the cat sat down"]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
LONG = "the cat sat on a mat, " * 20
# These have nothing, white space at their ends, special tokens spelled out, or a twin.
AWKWARD = [
    *TEXTS,
    "",
    " \n",
    " the mat \n",
    "[CLS] a dog",
    "a dog [SEP]",
    "[SEP]a [CLS] dog",
    "[PAD] a [PAD] dog[PAD]",
    "<s>a <pad> dog</s>",
    "a dog",
]
_ROOT = tempfile.TemporaryDirectory(prefix="tiny-pooled-")


def saved(*parts):
    folder = tempfile.mkdtemp(dir=_ROOT.name)
    for part in parts:
        part.save_pretrained(folder)
    return folder


@functools.cache
def classifier(family="llama", labels=("bad", "fair", "good"), seed=0, adds="bos"):
    """(the transformers model, its folder). Id 0 is its padding."""
    base = tiny_model(family, seed)
    config = base.config
    config.id2label, config.pad_token_id = dict(enumerate(labels)), 0
    config.label2id = {label: index for index, label in enumerate(labels)}
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.base_model.load_state_dict(base.base_model.state_dict())
    model.score.weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(seed))
    return model, saved(model, tiny_tokenizer(adds))


@torch.no_grad()
def reference_classes(model, folder, given):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if isinstance(given, str):
        given = tokenizer(given)["input_ids"]
    elif isinstance(given[0], dict):
        given = tokenizer.apply_chat_template(given, return_dict=True)["input_ids"]
    return model(torch.tensor([given]), use_cache=False).logits[0].numpy()


def headless(family="llama", chats=False):
    """A new folder as `AutoModel` saves it, with a tokenizer that ends each text with an EOS."""
    tokenizer = tiny_tokenizer("eos")
    tokenizer.chat_template = tokenizer.chat_template if chats else None
    return saved(tiny_model(family).base_model, tokenizer)


def reranker():
    return tiny_encoder("bert", "ForSequenceClassification", num_labels=1)


@functools.cache
def retriever():
    """An encoder's folder with a limit of 40 tokens, and prompts for queries and documents."""
    folder = shutil.copytree(tiny_encoder("bert"), saved(), dirs_exist_ok=True)
    return add_modules(Path(folder), prompts={"query": "dogs? ", "document": "then: "})


def add_modules(folder, mode="mean_tokens", after=(), **settings):
    """The files of sentence-transformers before version 5.4, which most checkpoints have."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in after}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, contents in {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 48} | flags,
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False},
        "config_sentence_transformers.json": settings,
    }.items():
        (folder / name).write_text(json.dumps(contents))
    return folder
