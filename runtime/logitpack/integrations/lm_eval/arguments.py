"""Loads the model that `--model_args` describes, in `hf`'s words or in ours."""

import os
from functools import partial
from typing import Any

import torch
import transformers
from lm_eval.models.utils import resolve_max_length

import logitpack
from logitpack.arrays import dtype_name
from logitpack.backends.choice import choose
from logitpack.backends.hardware import BACKENDS
from logitpack.backends.sizing import default_dtype
from logitpack.checkpoints.gguf.tokenizer import read_tokenizer
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.memory import inner_model
from logitpack.checkpoints.saved import SavedModel, is_gguf
from logitpack.checkpoints.tokenizer import adapted_tokenizer, load_tokenizer
from logitpack.errors import InputError
from logitpack.integrations.lm_eval.caching import LiveModel
from logitpack.integrations.transformers_arguments import (
    HUB_KEYWORDS,
    IGNORED_KEYWORDS,
    LOAD_KEYWORDS,
    split_hub,
    with_quantization,
)
from logitpack.loading import load_from_hub

_PASSED_ON = {*LOAD_KEYWORDS, *HUB_KEYWORDS, "subfolder", "use_fast_tokenizer"}
_RENAMED = {"peft": "adapter", "torch_dtype": "dtype"}
# These change how `hf` works, but not what it answers.
_IGNORED = IGNORED_KEYWORDS | {"batch_size", "logits_cache", "max_batch_size"}
_GPTQ_LOADERS = ("autogptq", "gptqmodel")  # A GPTQ checkpoint needs no package to load it.
# These are refused, unless they are switched off.
_REMEDIES = {
    "autogptq": "name the weights model.safetensors, and leave it out",
    "delta": "add the delta to the base weights, and save them",
    "mixed_precision_dtype": "use dtype=",
    "parallelize": "use tp_degree= or dp_degree=",
    "softmax_dtype": "softmax is always in float32",
    "tp_plan": "use tp_degree=",
}
_ONLY_OURS = LOAD_KEYWORDS - {
    *("backend", "cache_dir", "device", "dtype", "gguf_file", "max_length", "pretrained"),
    *("revision", "token", "tokenizer"),
}
_DTYPES = {"float": "float32", "half": "float16", torch.float32: "float32"}
_HF_BACKENDS = ("default", "causal", "seq2seq")  # what `backend` means to `hf`


def open_model(
    pretrained: Any, add_bos: bool | None, arguments: dict[str, Any]
) -> tuple[logitpack.Model, LiveModel | None]:
    """`pretrained` is a name, one of our models, or a transformers model to follow."""
    options = _translated(arguments)
    kind = options.pop("backend") if options.get("backend") in _HF_BACKENDS else "default"
    if isinstance(pretrained, logitpack.Model):
        if options or add_bos is not None:
            name = min(options, default="add_bos_token")
            raise InputError(f"{name} cannot apply to a model that is loaded already; leave it out")
        model, live = pretrained, None
    else:
        model, live = _load(pretrained, add_bos, options, is_peft=arguments.get("peft") is not None)
    actual = kind_of(model)
    if kind not in ("default", actual):
        raise InputError(f"backend={kind}, but this model is {actual}; leave that out")
    if model.tokenizer is None:
        raise InputError("lm-eval needs a tokenizer, and this model has none; add tokenizer=NAME")
    return model, live


def kind_of(model: logitpack.Model) -> str:
    """`hf`'s name for it, though `hf` has none for a masked model."""
    if model.is_encoder:
        return "masked"
    return "seq2seq" if model.is_encoder_decoder else "causal"


def hf_max_length(model: logitpack.Model) -> int:
    """The length that `hf` uses where none is given."""
    config = transformers.AutoConfig.for_model(**model.config)
    return int(resolve_max_length(config, model.tokenizer))


def for_hf(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """`--model_args` that make `hf` compute as we would have, or None if some are only ours."""
    if arguments.keys() & _ONLY_OURS or arguments.get("backend", "default") not in _HF_BACKENDS:
        return None
    given = {name: value for name, value in arguments.items() if value is not None}
    dtype = given.pop("torch_dtype", given.get("dtype", "auto"))
    if dtype == "auto":
        device = None if given.get("device") == "cuda:0" else given.get("device")
        try:
            _, chosen = choose("auto", device)
        except InputError:  # Only `hf` runs on this accelerator.
            chosen = None
        on_cpu = chosen is not None and chosen.type == "cpu"
        dtype = dtype_name(default_dtype(on_cpu))
    softmax_dtype = "float64" if dtype in ("double", "float64") else "float32"
    # The logits cache misreads requests that differ only in where their context ends.
    return {"softmax_dtype": softmax_dtype, "logits_cache": False} | given | {"dtype": dtype}


def _translated(arguments: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for given, value in with_quantization(arguments).items():
        name = _RENAMED.get(given, given)
        if name in ("dtype", "softmax_dtype"):
            value = _DTYPES.get(value, value)
        if value is None or name in _IGNORED or (name, value) == ("softmax_dtype", "float32"):
            continue
        if name in _GPTQ_LOADERS and isinstance(value, bool):
            continue
        if name in options:
            raise InputError(f"{name} was given twice, under two names; keep one")
        if name in _PASSED_ON:
            options[name] = value
        elif name not in _REMEDIES:
            raise InputError(f"logitpack has no model argument {name}; see docs/lm-eval.md")
        elif value:
            raise InputError(f"logitpack does not support {name}={value}; {_REMEDIES[name]}")
    # The command line sends cuda:0 when no device was chosen, so that leaves the choice to `load`.
    capabilities = BACKENDS.get(str(options.get("backend")))
    is_on_host = capabilities is not None and capabilities.on_host
    if options.get("device") == "cuda:0" or (options.get("device") == "cpu" and is_on_host):
        del options["device"]
    if isinstance(options.get("buckets"), int):
        options["buckets"] = [options["buckets"]]
    return options


def _load(
    pretrained: Any, add_bos: bool | None, options: dict[str, Any], is_peft: bool
) -> tuple[logitpack.Model, LiveModel | None]:
    if pretrained is None:
        raise InputError("no model was named; add --model_args pretrained=NAME")
    if in_memory := isinstance(pretrained, torch.nn.Module):
        pretrained = inner_model(pretrained)
    if subfolder := options.pop("subfolder", None):
        if in_memory or not os.path.isdir(pretrained):
            raise InputError("subfolder works only in a local folder; download the model first")
        pretrained = os.path.join(pretrained, str(subfolder))

    name = pretrained.name_or_path if in_memory else pretrained
    tokenizer = options.pop("tokenizer", None)
    fast = options.pop("use_fast_tokenizer", True)
    # `hf` puts only the weights under cache_dir, so the tokenizer may be in the usual cache.
    tokenizer_hub, _ = split_hub(tokenizer or name, options, "tokenizer_config.json")
    hub, options = split_hub(name, options)
    revision = options.pop("revision", None)
    adapter = None if is_peft or tokenizer is not None else options.get("adapter")
    read = partial(_tokenizer, fast=fast, add_bos=add_bos)
    if tokenizer is None and (options.get("gguf_file") or is_gguf(name)):
        if add_bos is not None:  # Otherwise `load` reads the file's own tokenizer as it is.
            contents = SavedModel(name, revision, hub, options.get("gguf_file")).gguf
            tokenizer = contents and read_tokenizer(contents, add_bos)
    elif not callable(tokenizer):  # It is a name or None, and not a tokenizer itself.
        if add_bos is not None or not fast or in_memory:
            saved = None if tokenizer or in_memory else SavedModel(name, revision, hub)
            if saved and saved.adapter and saved.adapter is not saved.location:
                tokenizer = adapted_tokenizer(read(saved.location), saved.adapter, read)
            else:
                tokenizer = read(Location(tokenizer or name, revision, None, tokenizer_hub))
        elif tokenizer or tokenizer_hub != hub:
            tokenizer = load_tokenizer(tokenizer or name, revision=revision, hub=tokenizer_hub)
    if adapter and tokenizer is not None:  # As in `load`, and unlike `peft`, its own comes first.
        tokenizer = adapted_tokenizer(tokenizer, Location(adapter, None, None, hub), read)
    if add_bos is False:
        options["add_bos"] = False
    if in_memory:
        live = LiveModel(pretrained, tokenizer, options)
        return live.model, live
    if is_peft:  # `hf` reads it at the model's revision, and fits the embeddings to the tokenizer.
        options |= {"adapter_revision": revision, "resize_to_tokenizer": True}
    return load_from_hub(pretrained, hub, revision=revision, tokenizer=tokenizer, **options), None


def _tokenizer(location: Location, fast: bool, add_bos: bool | None) -> Any:
    settings = {} if add_bos is None else {"add_bos_token": add_bos}
    try:
        return transformers.AutoTokenizer.from_pretrained(
            location.folder or location.name,
            use_fast=fast,
            trust_remote_code=False,
            **location.hub_arguments | settings,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"the tokenizer of {location.name!r} failed to load "
            f"({' '.join(str(error).split()):.300}); check the name, or give another as tokenizer="
        ) from error
