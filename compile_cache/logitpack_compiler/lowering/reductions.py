"""Sums, norms, products and sums over ranks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import values as hlo
from logitpack_compiler.hlo.values import Value
from logitpack_compiler.lowering.rules import Call, lowers, widened

Dims = int | Sequence[int] | None


def _reduce(
    opcode: str, call: Call, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    x = hlo.convert(hlo.convert(x, call.dtype), widened(call.dtype))
    return hlo.reshape(hlo.reduce(opcode, x, [axis % x.rank for axis in dims]), call.shape)


lowers("sum")(partial(_reduce, "add"))
lowers("amax", "max.default")(partial(_reduce, "maximum"))
lowers("amin", "min.default")(partial(_reduce, "minimum"))
lowers("any")(partial(_reduce, "or"))
lowers("all")(partial(_reduce, "and"))


@lowers("rms_norm")
def rms_norm(
    call: Call, x: Value, over: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    x = hlo.convert(x, torch.float32)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normed = x * hlo.unary("rsqrt", _mean(x * x, over) + eps)
    return normed if weight is None else normed * weight


@lowers("layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    over: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    x = hlo.convert(x, torch.float32)
    normed = rms_norm(call, x - _mean(x, over), over, weight, eps)
    return normed if bias is None else normed + bias


def _mean(x: Value, last_axes: Sequence[int]) -> Value:
    return hlo.reduce("add", x, range(x.rank - len(last_axes), x.rank)) / math.prod(last_axes)


@lowers("matmul", "mm.default", "bmm.default")
def matmul(call: Call, left: Value, right: Value) -> Value:
    _require_floats(left, "a product")
    # Operands that were only widened go in narrow: the chip then multiplies at 16-bit speed and
    # still adds in float32, and no wide copy of a weight is made.
    sources = [each.operands[0] if each.opcode == "convert" else each for each in (left, right)]
    narrow = sources[0].dtype == sources[1].dtype in (torch.float16, torch.bfloat16)
    if narrow and call.dtype == torch.float32:
        left, right = sources

    batch: hlo.Shape = ()
    if right.rank > 2:
        left = hlo.reshape(left, (1, *left.shape)) if left.rank == 1 else left
        batch = tuple(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
        left, right = (hlo.broadcast(each, batch + each.shape[-2:]) for each in (left, right))
    axes = {
        "lhs_contracting_dimensions": [left.rank - 1],
        "rhs_contracting_dimensions": [len(batch)],
        "lhs_batch_dimensions": list(range(len(batch))),
        "rhs_batch_dimensions": list(range(len(batch))),
    }
    shape = left.shape[:-1] + right.shape[len(batch) + 1 :]
    product = Value("dot", shape, call.dtype, (left, right), {"dot_dimension_numbers": axes})
    return hlo.reshape(product, call.shape)


@lowers("all_reduce")
def all_reduce(call: Call, x: Value, operation: str, group: str) -> Value:
    """A graph has one group, of all its replicas."""
    opcode = {"sum": "add", "max": "maximum", "min": "minimum"}.get(operation)
    if opcode is None:
        raise CompileError(f"ranks can be reduced by sum, max or min, not by {operation}")
    _require_floats(x, "a reduction over ranks")
    if call.replicas == 1:
        return x
    fields = {"replica_groups": [{"replica_ids": list(range(call.replicas))}]}
    return Value("all-reduce", x.shape, x.dtype, (x,), fields, hlo.reducer(opcode, x.dtype))


def _require_floats(x: Value, what: str) -> None:
    if not x.dtype.is_floating_point:
        raise CompileError(f"the chip would round {what} of integers; convert them to float32")
