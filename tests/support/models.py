"""Tiny random checkpoints saved by transformers, and transformers' answers for any checkpoint."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.support.configs import (
    BOS,
    CLS,
    EOS,
    INSTALLED,
    SEP,
    VOCAB,
    encoder_settings,
    tiny_settings,
)

_CORPUS = "the cat sat on the mat and the dog ran in the rain while hello world dogs bark then"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny_tokenizer(adds=None):
    """A byte-level BPE with a few merges. `adds` is "bos", "eos" or None."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = byte_level(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([_CORPUS], trainer)
    if adds:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single={"bos": "<s> $A", "eos": "$A </s>"}[adds],
            special_tokens=[("<s>", BOS), ("</s>", EOS)],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=None if adds == "eos" else "<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=_CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_model(family, seed=0, **overrides):
    """Its weights are large enough that a wrong mask, position or bias shows."""
    if family not in INSTALLED:
        pytest.skip(f"this version of transformers lacks {family}")
    config = transformers.AutoConfig.for_model(**tiny_settings(family, **overrides))
    model = auto_class(config).from_config(config, attn_implementation="eager").eval()
    if family == "t5" and overrides.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return _disturbed(model, seed)


def _disturbed(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
        for name, weight in [*model.named_parameters(), *scalars]:
            noise = torch.randn(weight.shape, generator=generator)
            # A gain is disturbed around 1, unless its family stores it less one.
            is_gain = weight.ndim == 1 and bool((weight == 1).all())
            weight.copy_(noise * (1.0 if "relative" in name else 0.15) + is_gain)
            if name.endswith("A_log"):  # DeltaNet's heads forget over 1 to 1,000 tokens.
                weight += torch.linspace(-7, 1, len(weight))
    return model


def tiny_checkpoint(family, tokenizer="plain", **overrides):
    """A folder, shared within the process: copy it before changing it.

    `tokenizer` is "plain", "bos" or None, and `seed=` gives other weights.
    """
    return _saved(family, tokenizer, json.dumps(overrides, sort_keys=True))


def generating_checkpoint(family, tokenizer="plain"):
    """transformers' cache fails on a T5 with a deeper decoder, and a tied T5 repeats one token."""
    t5 = {"num_decoder_layers": 2, "tie_word_embeddings": False}
    return tiny_checkpoint(family, tokenizer, **t5 if family == "t5" else {})


@functools.cache
def _saved(family, tokenizer, overrides):
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tiny_model(family, **json.loads(overrides)).save_pretrained(folder)
    if tokenizer:
        adds = "eos" if family == "t5" else {"plain": None, "bos": "bos"}[tokenizer]
        tiny_tokenizer(adds).save_pretrained(folder)
    return folder


def encoder_tokenizer(token_types=False):
    """A byte-level BPE, so words have several tokens, with BERT's special tokens and templates."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = byte_level(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = {
        "cls_token": "[CLS]",
        "pad_token": "[PAD]",
        "sep_token": "[SEP]",
        "mask_token": "[MASK]",
    }
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=list(special.values()),
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([_CORPUS], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)],
    )
    names = ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=names, **special
    )


def tiny_encoder(name, head="Model", **overrides):
    """A shared folder with a tokenizer. `head` is "Model", "ForMaskedLM" or another class's end."""
    return _saved_encoder(name, head, json.dumps(overrides, sort_keys=True))


@functools.cache
def _saved_encoder(name, head, overrides):
    overrides = json.loads(overrides)
    seed = overrides.pop("seed", 0)
    config = transformers.AutoConfig.for_model(**encoder_settings(name, **overrides))
    model = _encoder_class(head).from_config(config, attn_implementation="eager").eval()
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _disturbed(model, seed).save_pretrained(folder)
    encoder_tokenizer(token_types=config.model_type == "bert").save_pretrained(folder)
    return folder


@functools.lru_cache(maxsize=4)
def reference_encoder(folder, head="Model"):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return _encoder_class(head).from_pretrained(folder, **options).eval()


def _encoder_class(head):
    return getattr(transformers, "AutoModel" + head.removeprefix("Model"))


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if "vision_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@functools.lru_cache(maxsize=4)
def reference_model(name, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(name)
    loader = auto_class(config)
    return loader.from_pretrained(name, dtype=dtype, attn_implementation="eager").eval()


@torch.no_grad()
def reference_outputs(model, ids, decoder_ids=None):
    """`model` is a transformers model or the name of one."""
    model = model if isinstance(model, torch.nn.Module) else reference_model(model)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": decoder_ids} if decoder_ids else {})
    batch = {key: torch.tensor([list(map(int, value))]) for key, value in inputs.items()}
    return model(**batch, output_hidden_states=True, use_cache=False)


def reference_logits(model, ids, decoder_ids=None):
    """[length, vocabulary] for one unpadded sequence."""
    return reference_outputs(model, ids, decoder_ids).logits[0].float()


def reference_distributions(model, context_ids, token_ids):
    """[tokens, vocabulary]: the log-probabilities from which each of `token_ids` is predicted."""
    model = model if isinstance(model, torch.nn.Module) else reference_model(model)
    context, tokens = list(context_ids), list(token_ids)
    if model.config.is_encoder_decoder:
        start = model.config.decoder_start_token_id
        return reference_logits(model, context, [start, *tokens[:-1]]).log_softmax(-1)
    return reference_logits(model, (context + tokens)[:-1])[-len(tokens) :].log_softmax(-1)


def reference_logprobs(model, context_ids, token_ids):
    """[tokens], as a NumPy array."""
    distributions = reference_distributions(model, context_ids, token_ids)
    return distributions[range(len(token_ids)), list(map(int, token_ids))].numpy()
