"""The table of ATen operators that can be lowered.

A rule takes a `Call` and then the operator's own arguments, with values in place of tensors. It
may answer in any type: the result is converted to the one that PyTorch gives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from logitpack_compiler.hlo.values import Shape

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}  # by "name.overload", or by "name" for all overloads


@dataclass(frozen=True)
class Call:
    """The shape and type of an operator's first result, and how many ranks run it."""

    shape: Shape
    dtype: torch.dtype
    replicas: int


def lowers(*operators: str) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def on_chip(dtype: torch.dtype) -> torch.dtype:
    """PyTorch's indices have 64 bits, and the chip's 32."""
    return torch.int32 if dtype == torch.int64 else dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch computes a result of `dtype`, before it rounds once."""
    return torch.float32 if dtype.is_floating_point else dtype
