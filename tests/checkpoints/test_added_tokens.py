"""Adapters that were trained after `resize_token_embeddings`."""

import peft
import pytest
import torch

import logitpack
from logitpack.checkpoints.location import Hub
from logitpack.loading import load_from_hub, plan
from tests.checkpoints.support import trained
from tests.families.checks import assert_close
from tests.support.configs import VOCAB
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BOTH = ["embed_tokens", "lm_head"]
# name: (family, vocabulary size, LoRA settings, whether PEFT saves the embeddings)
CASES = {
    "frozen": ("llama", VOCAB + 3, {}, True),
    "smaller": ("llama", VOCAB - 5, {}, True),
    "tied": ("gpt2", VOCAB + 3, {}, True),
    "head-with-bias": ("gptj", VOCAB + 3, {}, True),
    "encoder-decoder": ("t5", VOCAB + 3, {}, True),
    "targeted": ("llama", VOCAB + 3, {"target_modules": BOTH}, True),
    "trained-whole": ("llama", VOCAB + 3, {"modules_to_save": BOTH}, False),
    "trained-whole-and-saved": ("llama", VOCAB + 3, {"modules_to_save": BOTH}, True),
    "trained-whole-tied": ("gemma2", VOCAB + 3, {"modules_to_save": BOTH}, False),
    "only-factors": ("llama", VOCAB + 3, {"target_modules": BOTH}, False),
    "only-the-embedding": ("gemma2", VOCAB + 3, {"modules_to_save": BOTH[:1]}, False),
}


@pytest.fixture(autouse=True)
def _no_jitter(monkeypatch):
    """transformers draws new rows very near the old ones' mean. This makes them that mean."""

    def sample(self, sample_shape):
        return self.mean.expand(*sample_shape, -1)

    monkeypatch.setattr(torch.distributions.MultivariateNormal, "sample", sample)


def assert_as_peft_loads_it(model, family, vocab, adapter):
    base = tiny_model(family)
    base.resize_token_embeddings(vocab)
    reference = peft.PeftModel.from_pretrained(base, adapter).eval()
    ids = [5, vocab - 1, 9, vocab - 2]
    fed = ids if family == "t5" else None
    logits = model.logits([ids], decoder_input_ids=fed and [fed])[0]
    assert model.vocab_size == model.config["vocab_size"] == vocab
    assert_close(logits, reference_logits(reference, ids, fed))


@pytest.mark.parametrize("case", CASES)
def test_matches_peft(tmp_path, case):
    family, vocab, settings, saves = CASES[case]
    tuned = trained(family, overrides={"vocab_size": vocab}, **settings)
    tuned.save_pretrained(tmp_path, save_embedding_layers=saves)
    options = {"backend": "torch", "adapter": tmp_path}
    model = logitpack.load(tiny_checkpoint(family, None), **options)
    assert_as_peft_loads_it(model, family, vocab, tmp_path)
    assert plan(tiny_checkpoint(family, None), **options).architecture.vocab == vocab


def extended_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(VOCAB + 3 - len(tokenizer))])
    return tokenizer


def test_the_tokenizer_beside_such_an_adapter_is_used(tmp_path):
    tuned = trained("llama", overrides={"vocab_size": VOCAB + 3})
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    extended_tokenizer().save_pretrained(tmp_path)
    model = logitpack.load(tiny_checkpoint("llama"), backend="torch", adapter=tmp_path)
    assert model.tokenizer.get_vocab() == extended_tokenizer().get_vocab()


@pytest.mark.parametrize("make", [tiny_tokenizer, extended_tokenizer])
def test_resizing_to_the_tokenizer_as_lm_eval_does(tmp_path, make):
    trained("llama").save_pretrained(tmp_path)
    options = {"backend": "torch", "adapter": tmp_path, "tokenizer": make()}
    model = load_from_hub(tiny_checkpoint("llama"), Hub(), resize_to_tokenizer=True, **options)
    assert_as_peft_loads_it(model, "llama", len(make()), tmp_path)
