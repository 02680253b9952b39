"""A model's or an adapter's tensors, from a folder, from the hub or drawn at random."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import Stored, all_tensors, find_weight_files
from logitpack.checkpoints.location import Location, Name
from logitpack.checkpoints.lora import checked_config
from logitpack.checkpoints.origin import Mark, Origin
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import InputError
from logitpack.families import Family, describe
from logitpack.layers.quantization import dense


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Stored]
    marks: tuple[Mark, ...]  # what identifies them in a fingerprint
    lora_config: dict[str, Any] | None = None  # set if they are an adapter


def read_model(saved: SavedModel, family: Family) -> Weights:
    tensors, files = saved.tensors(family)
    if (revision := saved.location.revision) is None:
        return Weights(tensors, files)
    # One commit may hold many GGUF files.
    return Weights(tensors, (revision, saved.name) if saved.gguf else (revision,))


def warn_of_unused_adapter(location: Location) -> None:
    if location.folder and location.find("adapter_config.json"):
        message = f"the adapter in {location.name} is left out; adapter= applies it"
        warnings.warn(message, stacklevel=4)


def read_adapter(location: Location) -> Weights:
    """An adapter is read at once, so that training may go on to overwrite its files."""
    config = checked_config(location.read_json("adapter_config.json"))
    files = find_weight_files(location, "adapter_model.safetensors", "adapter_model.bin")
    tensors = {
        name: Stored.of(dense(each.read()).clone()) for name, each in all_tensors(files).items()
    }
    marks = [location.revision] if location.revision else [file.digest() for file in files]
    return Weights(tensors, (*marks, json.dumps(config, sort_keys=True)), config)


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


def read_update(
    origin: Origin, has_lm_head: bool, name: Name, revision: str | None
) -> tuple[Weights, Origin]:
    """The whole model or the adapter saved as `name`, and the origin of a model that takes it."""
    saved = SavedModel(name, revision, origin.hub, marker=None)
    location = saved.location
    if not saved.config and location.find("adapter_config.json"):
        adapter = read_adapter(location)
        return adapter, origin.marked(*adapter.marks)
    warn_of_unused_adapter(location)
    ours = describe(origin.config)
    theirs = describe(saved.config or origin.config)
    # Neither size changes a result by itself, and the tensors' shapes are checked for both.
    differing = [
        field
        for field, value in vars(theirs.architecture).items()
        if field not in ("vocab", "max_positions") and value != getattr(ours.architecture, field)
    ]
    differing += ["labels"] * (theirs.labels != ours.labels)
    if differing:
        raise InputError(
            f"the config.json of {location.name} describes another model (its "
            f"{', '.join(differing)} differ), so new weights are not enough; use logitpack.load"
        )
    weights = read_model(saved, theirs)
    checkpoint = Checkpoint.of(theirs, weights.tensors)
    if has_lm_head and not checkpoint.has_lm_head:
        raise InputError(f"{location.name} has no language-model head; use logitpack.load")
    return replace(weights, tensors=checkpoint.tensors()), replace(origin, marks=weights.marks)
