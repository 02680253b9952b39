"""Tensors that the caller holds in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from logitpack.checkpoints.files import Stored
from logitpack.errors import InputError


def snapshot(state_dict: Any) -> dict[str, Stored]:
    """Copy to the host, so that further training changes nothing here. Tied tensors stay one."""
    if not isinstance(state_dict, Mapping):
        raise InputError(f"expected a dict of tensors by name, not {type(state_dict).__name__}")
    copies: dict[tuple[Any, ...], Stored] = {}
    tensors = {}
    for name, value in state_dict.items():
        tensor = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise InputError(f"{name!r} must be a name with a tensor that holds data")
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if place not in copies:
            copies[place] = Stored.of(tensor.detach().to("cpu", copy=True))
        tensors[name] = copies[place]
    return tensors
