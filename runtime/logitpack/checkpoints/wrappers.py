"""Sees through the modules that training wraps around a model, or around its parts."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from logitpack.checkpoints.files import Stored
from logitpack.errors import InputError

# What DataParallel and DDP, torch.compile, FSDP and activation checkpointing call their child.
_CHILDREN = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPER = re.compile(rf"(?<![^.])(?:{'|'.join(_CHILDREN)})\.")


def unwrapped(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors under names without the wrappers' parts, and without PEFT's prefix."""
    given_names: dict[str, str] = {}
    for given in tensors:
        name = _WRAPPER.sub("", given).removeprefix("base_model.model.")
        first = given_names.setdefault(name, given)
        if tensors[first] is not tensors[given]:
            raise InputError(f"{first} and {given} name the same weight; give it only once")
    return {name: tensors[given] for name, given in given_names.items()}


def inner_model(model: Any) -> Any:
    """The transformers or PEFT model inside any wrappers."""
    while isinstance(model, torch.nn.Module):
        children = dict(model.named_children())
        if name := next(filter(children.__contains__, _CHILDREN), None):
            model = children[name]
        elif hasattr(model, "config"):
            return model
        else:
            break
    raise InputError(f"expected a transformers model, not {type(model).__name__}; see load")
