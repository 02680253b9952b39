"""Operators that make tensors or rearrange them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from logitpack_compiler.hlo import values as hlo
from logitpack_compiler.hlo.values import Number, Value
from logitpack_compiler.lowering.rules import Call, lowers, widened


@lowers("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy", "wait_tensor")
def same(_: Call, x: Value, **__: Any) -> Value:
    return x


@lowers("view.default", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
def reshape(call: Call, x: Value, *_: Any) -> Value:
    return hlo.reshape(x, call.shape)


@lowers("expand", "expand_as")
def expand(call: Call, x: Value, *_: Any) -> Value:
    return hlo.broadcast(x, call.shape)


@lowers("permute")
def permute(_: Call, x: Value, order: Sequence[int]) -> Value:
    return hlo.transpose(x, [axis % x.rank for axis in order])


@lowers("transpose", "mT")
def transpose(_: Call, x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return hlo.transpose(x, order)


@lowers("t", "numpy_T")
def reverse_axes(_: Call, x: Value) -> Value:
    return hlo.transpose(x, range(x.rank)[::-1])


@lowers("slice")
def cut(
    _: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return hlo.cut(x, dim % x.rank, *slice(start, end, step).indices(x.shape[dim]))


@lowers("select")
def select(call: Call, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return hlo.reshape(hlo.cut(x, dim % x.rank, index, index + 1), call.shape)


@lowers("unbind")
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(call, x, dim, index) for index in range(x.shape[dim])]


@lowers("split", "split_with_sizes")
def split(_: Call, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    length = x.shape[dim]
    edges = (
        [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    )
    return [hlo.cut(x, dim % x.rank, start, stop) for start, stop in pairwise(edges)]


@lowers("chunk")
def chunk(call: Call, x: Value, _: int, dim: int = 0) -> list[Value]:
    return split(call, x, call.shape[dim], dim)


@lowers("cat")
def concatenate(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return hlo.concatenate([hlo.convert(part, call.dtype) for part in parts], dim % len(call.shape))


@lowers("stack")
def stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    layer = hlo.resized(call.shape, dim % len(call.shape), 1)
    return concatenate(call, [hlo.reshape(part, layer) for part in parts], dim)


@lowers("arange")
def arange(call: Call, *bounds: Number, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    counted = hlo.convert(hlo.iota(call.shape, 0), widened(call.dtype))
    counted = counted if step == 1 else counted * step
    return counted if start == 0 else counted + start


@lowers("full", "full_like", "new_full", "scalar_tensor")
def full(call: Call, *arguments: Any, **_: Any) -> Value:
    return hlo.broadcast(hlo.constant(arguments[-1], call.dtype), call.shape)


@lowers("zeros", "zeros_like", "new_zeros")
def zeros(call: Call, *_: Any, **__: Any) -> Value:
    return full(call, 0)


@lowers("ones", "ones_like", "new_ones")
def ones(call: Call, *_: Any, **__: Any) -> Value:
    return full(call, 1)
