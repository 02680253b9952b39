"""A saved model or adapter: its config, and its tensors from files or drawn at random."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from logitpack.checkpoints.checkpoint import adapter_vocab, classifier_head
from logitpack.checkpoints.files import LazyTensor, all_tensors, find_weight_files
from logitpack.checkpoints.gguf import read_config
from logitpack.checkpoints.gguf.file import Contents, read_contents
from logitpack.checkpoints.gguf.tensors import read_tensors
from logitpack.checkpoints.gguf.tokenizer import stop_ids
from logitpack.checkpoints.location import DEFAULT_HUB, Hub, Location
from logitpack.checkpoints.lora import Adapter, checked_config, required, split_adapter
from logitpack.checkpoints.origin import Digest
from logitpack.checkpoints.quantized import decoded
from logitpack.errors import Error, InputError
from logitpack.families import Family, describe, with_vocab
from logitpack.layers.quantization import dense
from logitpack.options import Name

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, LazyTensor]
    weight_digests: tuple[Digest, ...]  # These identify the tensors in a fingerprint.


@dataclass(frozen=True)
class SavedAdapter:
    location: Location
    lora: Adapter
    weight_digests: tuple[Digest, ...]


class SavedModel:
    """A model in a folder, in a hub repository or in a GGUF file.

    Opening it fetches the config alone, or else the whole GGUF file, which holds the config.
    If `name` holds an adapter, that becomes `adapter`, and the rest describes its base model.
    """

    def __init__(
        self,
        name: Name,
        revision: str | None = None,
        hub: Hub = DEFAULT_HUB,
        gguf_file: Name | None = None,
        marker: str | None = "config.json",
        with_adapter: bool = True,
    ) -> None:
        self.gguf: Contents | None = None
        self.adapter: Location | None = None
        if gguf_file is None and not is_gguf(name):
            location = Location(name, revision, None, hub)
            location.find("config.json")  # It comes first, so that a failure to fetch names it.
            if with_adapter and location.find(ADAPTER_CONFIG):
                self.adapter, location = location, _base_of(location)
            if marker is not None:
                location.require(marker)
            self.location, self.name = location, location.name
            self.config = location.read_json("config.json")
        else:
            self.location, filename, self.name = _find_gguf(name, revision, hub, gguf_file)
            self.gguf = read_contents(self.location, filename)
            self.config = read_config(self.gguf)

    def generation_config(self) -> Mapping[str, Any]:
        if self.gguf:
            return {"eos_token_id": ids} if (ids := stop_ids(self.gguf)) else {}
        return self.location.read_json("generation_config.json")

    def preprocessing(self) -> Mapping[str, Any]:
        """The image processor's settings, which a whole processor saves within its own."""
        nested = self.location.read_json("processor_config.json").get("image_processor")
        return nested or self.location.read_json("preprocessor_config.json")


def is_gguf(name: Any) -> bool:
    """Whether `name` is the path of a GGUF file, as opposed to a folder or a hub id."""
    if not isinstance(name, str | os.PathLike):
        return False
    path = Path(name).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def special_token(settings: dict[str, Any], key: str) -> Any:
    """The text of a token in tokenizer_config.json, which may give it as a dict with its flags."""
    token = settings.get(key)
    return token.get("content") if isinstance(token, dict) else token


def is_only_adapter(location: Location) -> bool:
    """Whether it holds an adapter with no model. On the hub, a config.json stands for a model."""
    if not location.find(ADAPTER_CONFIG):
        return False
    names = [name + ending for name in _WEIGHT_FILES for ending in ("", ".index.json")]
    has_weights = location.folder is None or any(map(location.find, names))
    return not (has_weights and location.find("config.json"))


def read_model(saved: SavedModel, family: Family, adapted: Family | None = None) -> Weights:
    """The tensors have transformers' names, and none of them is read yet.

    An adapter may make another family of the model, `adapted`, which needs more of them.
    """
    location = saved.location
    if adapted:
        family = replace(family, unused=tuple(set(family.unused) & set(adapted.unused)))
    if saved.gguf:
        # One commit may hold many GGUF files.
        digests = (location.revision, saved.name) if location.revision else saved.gguf.files
        return Weights(read_tensors(saved.gguf, family), digests)
    files = find_weight_files(location, *_WEIGHT_FILES, skips=family.skips)
    used = {name: each for name, each in all_tensors(files).items() if not family.skips(name)}
    commit = location.revision  # Without a config.json, only finding the weights has pinned it.
    return Weights(decoded(used, saved.config), (commit,) if commit else tuple(files))


def read_adapter(location: Location) -> SavedAdapter:
    """An adapter is read at once, so that training may go on to overwrite its files."""
    config = checked_config(location.read_json(ADAPTER_CONFIG))
    files = find_weight_files(location, "adapter_model.safetensors", "adapter_model.bin")
    tensors = {
        name: LazyTensor.of(dense(each.read()).clone()) for name, each in all_tensors(files).items()
    }
    frozen, adapter = split_adapter(tensors, config)
    digests = [location.revision] if location.revision else [file.digest() for file in files]
    digests.append(json.dumps(config, sort_keys=True))
    return SavedAdapter(location, replace(required(adapter), frozen=frozen), tuple(digests))


def adapted_config(config: dict[str, Any], adapter: SavedAdapter | None) -> dict[str, Any]:
    """The base model's config.json, with the vocabulary size and the head of the adapter."""
    if adapter is None:
        return config
    family, lora = describe(config), adapter.lora
    if (vocab := adapter_vocab(family, lora)) not in (None, family.architecture.vocab):
        config = with_vocab(config, vocab)
    keeps_head = family.labels and family.classifier.weight not in {
        *lora.replacements,
        *lora.frozen,
    }
    if not lora.is_for_classifying or keeps_head:
        return config
    if (count := classifier_head(family, lora).shape[0]) == len(family.labels):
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
    if describe(config).classifier.pooling != "last":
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
    elif family.architecture.head_transform:
        auto = transformers.AutoModelForMaskedLM
    elif family.architecture.bidirectional:
        auto = transformers.AutoModel
    elif type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("cpu"):
        drawn = auto.from_config(settings, trust_remote_code=False).state_dict()
    tensors = {name: tensor for name, tensor in drawn.items() if not family.skips(name)}
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return Weights(
        {name: LazyTensor.of(each) for name, each in tensors.items()}, (digest.hexdigest(),)
    )


def _find_gguf(
    name: Name, revision: str | None, hub: Hub, gguf_file: Name | None
) -> tuple[Location, str, str]:
    """The location of a GGUF file, its name there, and the name under which the model is known."""
    if gguf_file is None:
        path = Path(name).expanduser()
        if not path.is_file():
            raise InputError(
                f"the file {os.fspath(name)!r} does not exist; check the path, or for a file "
                "on the hub, give its repository as the name and the file as gguf_file="
            )
        return Location(path.absolute().parent, None, None), path.name, os.fspath(name)
    if is_gguf(name) and os.path.isfile(name):
        raise InputError(f"{name} is a GGUF file already; leave out gguf_file=")
    if not isinstance(gguf_file, str | os.PathLike):
        raise InputError(f"gguf_file must be the name of a file, not {gguf_file!r:.60}")
    location, filename = Location(name, revision, None, hub), os.fspath(gguf_file)
    return location, filename, f"{location.name}/{filename}"


def _base_of(adapter: Location) -> Location:
    """As in transformers, only a folder's own model comes before the one that the adapter names.

    The weights beside an adapter on the hub often have it merged in already.
    """
    config = adapter.read_json(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path") or adapter.name
    if not is_only_adapter(adapter) and (adapter.folder or name == adapter.name):
        return adapter
    remedy = "load that model by its hub id or folder, with this as adapter="
    if name == adapter.name or not isinstance(name, str):
        raise InputError(f"{adapter.name} is an adapter that names no base model; {remedy}")
    try:
        return Location(name, config.get("revision"), "config.json", adapter.hub)
    except Error as error:
        raise type(error)(
            f"{adapter.name} is an adapter for {name}, which cannot be read ({error}); "
            f"or else {remedy}"
        ) from error
