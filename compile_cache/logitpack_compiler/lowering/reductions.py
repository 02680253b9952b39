"""Lowers the operators that reduce an axis: sums, norms, products and the largest entries."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from logitpack_compiler import hlo
from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import Function, Value
from logitpack_compiler.lowering.operators import Call, lowers, widened

# Sums, norms, products and sums over ranks.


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


# The largest entries and their indices, without XLA's `topk` or two-operand `reduce`.
#
# `neuronx-cc` takes neither. Ties go to the lowest index. A row with a NaN gives a NaN maximum and
# some index within the row.


# Up to here, a pass over the data for each entry is cheaper than sorting all of it.
MOST_PASSES = 32
_EXACT_IN_FLOAT32 = 2**24


@lowers("max.dim")
def largest(call: Call, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    axis = dim % x.rank
    peak = hlo.reduce("maximum", x, [axis])
    index = _first(hlo.compare("EQ", x, peak), axis)
    return [hlo.reshape(peak, call.shape), hlo.reshape(index, call.shape)]


@lowers("argmax")
def argmax(call: Call, x: Value, dim: int, keepdim: bool = False) -> Value:
    return largest(call, x, dim)[1]


@lowers("topk")
def topk(
    call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """-inf comes out as the lowest finite number, since infinities make NaNs on the chip."""
    if not (largest and x.dtype.is_floating_point):
        raise CompileError("only the largest of floating-point numbers can be found")
    lowest = torch.finfo(x.dtype).min
    x, axis = hlo.binary("maximum", x, lowest), dim % x.rank
    if k > MOST_PASSES:
        return [hlo.cut(each, axis, 0, k) for each in _sort_descending(x, axis)]

    peaks, indices = [], []
    left = hlo.constant(True, torch.bool)
    for _ in range(k):
        peaks.append(hlo.reduce("maximum", hlo.select(left, x, lowest), [axis]))
        indices.append(_first(hlo.binary("and", left, hlo.compare("EQ", x, peaks[-1])), axis))
        left = hlo.binary("and", left, hlo.compare("NE", hlo.iota(x.shape, axis), indices[-1]))
    return [hlo.concatenate(peaks, axis), hlo.concatenate(indices, axis)]


def _first(found: Value, axis: int) -> Value:
    """The lowest index at which `found` holds. The chip reduces in float32 whatever the type."""
    length = found.shape[axis]
    if length > _EXACT_IN_FLOAT32:
        raise CompileError(f"an axis of {length:,} entries is too long to search exactly")
    places = hlo.convert(hlo.iota(found.shape, axis), torch.float32)
    lowest = hlo.reduce("minimum", hlo.select(found, places, length - 1), [axis])
    return hlo.convert(lowest, torch.int32)


def _sort_descending(x: Value, axis: int) -> list[Value]:
    operands = (x, hlo.iota(x.shape, axis))
    pairs = tuple(hlo.parameter((), each.dtype) for each in operands for _ in range(2))
    comparator = Function(pairs, hlo.compare("GT", pairs[0], pairs[1]))
    fields = {"dimensions": [axis], "is_stable": True}
    both = Value("sort", x.shape, x.dtype, operands, fields, comparator)
    return [
        Value("get-tuple-element", x.shape, each.dtype, (both,), {"tuple_index": n})
        for n, each in enumerate(operands)
    ]
