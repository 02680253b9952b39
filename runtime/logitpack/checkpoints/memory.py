"""Reads a model or a state dict that the caller holds in memory."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitpack.checkpoints.files import WRAPPED_NAMES, LazyTensor
from logitpack.checkpoints.lora import checked_config
from logitpack.errors import InputError


def inner_model(model: Any) -> Any:
    """The transformers or PEFT model inside any wrappers."""
    while isinstance(model, torch.nn.Module):
        children = dict(model.named_children())
        if name := next((each for each in WRAPPED_NAMES if each in children), None):
            model = children[name]
        elif isinstance(model, torch.nn.Sequential):  # So are sentence-transformers' models.
            raise InputError(
                f"a {type(model).__name__} is a chain of modules, not one transformers model; "
                "save it to a folder, and give that to load"
            )
        elif hasattr(model, "config"):
            return model
        else:
            break
    raise InputError(f"expected a transformers model, not {type(model).__name__}; see load")


def snapshot(state_dict: Any) -> dict[str, LazyTensor]:
    """Copy to the host, so that further training changes nothing here. Tied tensors stay one."""
    if not isinstance(state_dict, Mapping):
        raise InputError(f"expected a dict of tensors by name, not {type(state_dict).__name__}")
    # Ties are found by address. All tensors are held at once, since a mapping that loads them
    # on demand, such as NumPy's, could otherwise reuse one address for two.
    originals = {name: _as_tensor(name, value) for name, value in state_dict.items()}
    copies: dict[tuple[Any, ...], LazyTensor] = {}
    tensors = {}
    for name, tensor in originals.items():
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if place not in copies:
            copies[place] = LazyTensor.of(tensor.to("cpu", copy=True))
        tensors[name] = copies[place]
    return tensors


def config_of(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
    if (method := (config.get("quantization_config") or {}).get("quant_method")) in ("awq", "gptq"):
        raise InputError(
            f"this model is quantised with {method}, whose kernels rearrange the weights in memory "
            "without saying how; give its checkpoint to logitpack.load, with any adapter="
        )
    # The config names the class that was saved, which need not be the one that loaded it.
    classes = (kind for module in model.modules() for kind in type(module).__mro__)
    names = (kind.__name__ for kind in classes if kind.__module__.startswith("transformers.models"))
    if name := next(names, None):
        config["architectures"] = [name]
    if config.get("model_type") == "mistral":
        # Mistral's class ignores these. Only a saved config with them is loaded as Ministral.
        config.pop("layer_types", None)
    return config


def has_new_head(model: Any) -> bool:
    """Whether it was loaded from a checkpoint that is no classifier's, so any such head is new."""
    saved_classes = model.config.architectures or ()
    return any(not name.endswith("ForSequenceClassification") for name in saved_classes)


def lora_config_of(model: torch.nn.Module) -> dict[str, Any] | None:
    """The config of a PEFT model's single active adapter, or None for a model without one."""
    configs = list(getattr(model, "peft_config", {}).values())
    if len(configs) > 1:
        raise InputError("this model has several adapters; delete all but one, or merge them")
    for state, meaning in (("merged", "merged in"), ("disable_adapters", "disabled")):
        if configs and any(getattr(module, state, None) is True for module in model.modules()):
            raise InputError(
                f"this model's adapter is {meaning}, which its weights do not show; "
                "undo that, or remove the adapter with PEFT's unload"
            )
    return checked_config(configs[0]) if configs else None


def _as_tensor(name: Any, value: Any) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype in (np.float16, np.float32, np.float64):
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    # A subclass may be sharded or quantised, with its values elsewhere.
    plain = type(value) in (Tensor, torch.nn.Parameter)
    if not isinstance(name, str) or not plain or value.is_meta or value.layout != torch.strided:
        raise InputError(
            f"{name!r} must be a name with a plain tensor that holds all its data; "
            "gather or dequantise the weights first"
        )
    tensor: Tensor = value.detach()
    return tensor
