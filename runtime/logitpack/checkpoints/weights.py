"""A model's or an adapter's tensors, from a folder, from the hub or drawn at random."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from logitpack.checkpoints.checkpoint import SCORE, adapter_vocab, classifier_head
from logitpack.checkpoints.files import Stored, all_tensors, find_weight_files
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.lora import Adapter, checked_config, required, split_adapter
from logitpack.checkpoints.origin import Mark
from logitpack.checkpoints.saved import ADAPTER_CONFIG, SavedModel, special_token
from logitpack.errors import InputError
from logitpack.families import Family, describe, with_vocab
from logitpack.layers.quantization import dense


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Stored]
    marks: tuple[Mark, ...]  # what identifies them in a fingerprint


@dataclass(frozen=True)
class SavedAdapter:
    location: Location
    lora: Adapter
    marks: tuple[Mark, ...]


def read_model(saved: SavedModel, family: Family) -> Weights:
    tensors, files = saved.tensors(family)
    if (revision := saved.location.revision) is None:
        return Weights(tensors, files)
    # One commit may hold many GGUF files.
    return Weights(tensors, (revision, saved.name) if saved.gguf else (revision,))


def read_adapter(location: Location) -> SavedAdapter:
    """An adapter is read at once, so that training may go on to overwrite its files."""
    config = checked_config(location.read_json(ADAPTER_CONFIG))
    files = find_weight_files(location, "adapter_model.safetensors", "adapter_model.bin")
    tensors = {
        name: Stored.of(dense(each.read()).clone()) for name, each in all_tensors(files).items()
    }
    frozen, adapter = split_adapter(tensors, config)
    marks = [location.revision] if location.revision else [file.digest() for file in files]
    marks.append(json.dumps(config, sort_keys=True))
    return SavedAdapter(location, replace(required(adapter), frozen=frozen), tuple(marks))


def adapted_config(config: dict[str, Any], adapter: SavedAdapter | None) -> dict[str, Any]:
    """The base model's config.json, with the vocabulary size and the head of the adapter."""
    if adapter is None:
        return config
    family, lora = describe(config), adapter.lora
    if (vocab := adapter_vocab(family, lora)) not in (None, family.architecture.vocab):
        config = with_vocab(config, vocab)
    keeps_head = family.labels and SCORE not in {*lora.replacements, *lora.frozen}
    if not lora.is_for_classifying or keeps_head:
        return config
    if (count := classifier_head(lora).shape[0]) == len(family.labels):
        return config
    saved_class = str((config.get("architectures") or [""])[0])
    stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", saved_class)
    config = config | {"architectures": [f"{stem}ForSequenceClassification"]}
    config.pop("num_labels", None)
    if len(config.get("id2label") or ()) != count:
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
        config["label2id"] = {f"LABEL_{index}": index for index in range(count)}
    return config


def with_trained_padding(
    config: dict[str, Any], adapter: SavedAdapter | None, tokenizer: Any
) -> dict[str, Any]:
    """A classifier's config, with the padding id under which its adapter was trained.

    The head reads the last token that is not padding. Trainers copy that id from the tokenizer into
    the model's config, but save only the tokenizer with an adapter.
    """
    if adapter is None or tokenizer is None or not adapter.lora.is_for_classifying:
        return config
    text = special_token(adapter.location.read_json("tokenizer_config.json"), "pad_token")
    padding = tokenizer.get_vocab().get(text) if isinstance(text, str) else None
    section = config.get("text_config") or config
    if padding is None or padding == section.get("pad_token_id"):
        return config
    section = section | {"pad_token_id": padding}
    return config | {"text_config": section} if config.get("text_config") else section


def draw_model(config: Mapping[str, Any]) -> Weights:
    """The weights that transformers' `from_config` draws from torch's global generator."""
    import transformers

    family = describe(config)
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"pretrained=False has transformers draw the weights, and its version "
            f"{transformers.__version__} lacks {config['model_type']}; upgrade it"
        )
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    auto: Any = transformers.AutoModelForCausalLM
    if family.architecture.encoder is not None:
        auto = transformers.AutoModelForSeq2SeqLM
    elif family.labels:
        auto = transformers.AutoModelForSequenceClassification
    elif type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("cpu"):
        drawn = auto.from_config(settings, trust_remote_code=False).state_dict()
    tensors = {name: tensor for name, tensor in drawn.items() if not family.skips(name)}
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return Weights({name: Stored.of(each) for name, each in tensors.items()}, (digest.hexdigest(),))
