"""The rules that lower ATen operators to HLO.

A rule takes a `Call` and then the operator's own arguments, with values in place of tensors. It
may answer in any type, since the result is converted to the one that PyTorch gives.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch

from logitpack_compiler import hlo
from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import Function, Number, Shape, Value

_Operand = Value | Number
_Dims = int | Sequence[int] | None
_Rule = TypeVar("_Rule", bound=Callable[..., Any])

# A key is "name.overload", or "name" for all overloads.
RULES: dict[str, Callable[..., Any]] = {}

# Each of these HLO operators stands for the ATen operators beside it.
_BINARY = {
    "subtract": ("sub",),
    "multiply": ("mul",),
    "divide": ("div.Tensor", "div.Scalar"),
    "maximum": ("maximum", "max.other", "clamp_min"),
    "minimum": ("minimum", "min.other", "clamp_max"),
    "and": ("__and__", "bitwise_and", "logical_and"),
    "or": ("__or__", "bitwise_or", "logical_or"),
}
_UNARY = {
    "abs": ("abs",),
    "cosine": ("cos",),
    "exponential": ("exp",),
    "floor": ("floor",),
    "log": ("log",),
    "logistic": ("sigmoid",),
    "not": ("bitwise_not", "logical_not"),
    "rsqrt": ("rsqrt",),
    "sine": ("sin",),
    "sqrt": ("sqrt",),
    "tanh": ("tanh",),
}
_REDUCTIONS = {
    "add": ("sum",),
    "maximum": ("amax", "max.default"),
    "minimum": ("amin", "min.default"),
    "or": ("any",),
    "and": ("all",),
}
# Abramowitz and Stegun 7.1.26 gives erfc within 1.5e-7. The highest power comes first.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# Both move whole rows of a matrix, the form that transformers-neuronx uses. The chip faults on an
# index that is out of range, which XLA on a CPU hides.
_GATHER_ROWS = {
    "offset_dims": [1],
    "collapsed_slice_dims": [0],
    "start_index_map": [0],
    "index_vector_dim": 1,
}
_SCATTER_ROWS = {
    "update_window_dims": [1],
    "inserted_window_dims": [0],
    "scatter_dims_to_operand_dims": [0],
    "index_vector_dim": 1,
}
# Up to this `k`, a pass over the data for each of `topk`'s entries is cheaper than a sort.
MOST_PASSES = 32
_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Call:
    """The shape and type of an operator's first result, and how many ranks run it."""

    shape: Shape
    dtype: torch.dtype
    replicas: int


def lowers(*operators: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def on_chip(dtype: torch.dtype) -> torch.dtype:
    """PyTorch's indices have 64 bits, and the chip's 32."""
    return torch.int32 if dtype == torch.int64 else dtype


def _widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch computes a result of `dtype`, before it rounds once."""
    return torch.float32 if dtype.is_floating_point else dtype


def _binary(opcode: str, call: Call, left: _Operand, right: _Operand) -> Value:
    # A Python number must not be rounded to 16 bits before it is used.
    has_number = not (isinstance(left, Value) and isinstance(right, Value))
    dtype = _widened(call.dtype) if has_number else call.dtype
    return hlo.binary(opcode, hlo.convert(left, dtype), right)


def _unary(opcode: str, call: Call, x: Value) -> Value:
    return hlo.unary(opcode, hlo.convert(x, _widened(call.dtype)))


def _compare(direction: str, _: Call, left: Value, right: _Operand) -> Value:
    def example(x: Value) -> torch.Tensor:
        return torch.empty([1] * x.rank, dtype=x.dtype, device="meta")

    dtype = torch.result_type(example(left), example(right) if isinstance(right, Value) else right)
    return hlo.compare(direction, hlo.convert(left, dtype), right)


def _reduce(
    opcode: str, call: Call, x: Value, dim: _Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    given = [dim] if isinstance(dim, int) else dim
    dims = given or range(x.rank)
    x = hlo.convert(hlo.convert(x, call.dtype), _widened(call.dtype))
    return hlo.reshape(hlo.reduce(opcode, x, [axis % x.rank for axis in dims]), call.shape)


for _opcode, _names in _BINARY.items():
    lowers(*_names)(partial(_binary, _opcode))
for _opcode, _names in _UNARY.items():
    lowers(*_names)(partial(_unary, _opcode))
for _opcode, _names in _REDUCTIONS.items():
    lowers(*_names)(partial(_reduce, _opcode))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(partial(_compare, _name.upper()))


@lowers("add")
def _add(call: Call, left: Value, right: _Operand) -> Value:
    return _binary("or" if call.dtype == torch.bool else "add", call, left, right)


@lowers("rsub")
def _subtract_from(call: Call, right: Value, left: _Operand) -> Value:
    return _binary("subtract", call, left, right)


@lowers("neg")
def _negate(_: Call, x: Value) -> Value:
    return x * -1


@lowers("reciprocal")
def _reciprocal(call: Call, x: Value) -> Value:
    return _binary("divide", call, 1, x)


@lowers("remainder")
def _remainder(call: Call, left: Value, right: _Operand) -> Value:
    """PyTorch's has the sign of the divisor, and HLO's that of the dividend."""
    rest = _binary("remainder", call, left, right)
    divisor = hlo.convert(right, rest.dtype)
    opposed = hlo.compare("NE", hlo.compare("LT", rest, 0), hlo.compare("LT", divisor, 0))
    return hlo.select(hlo.binary("and", opposed, hlo.compare("NE", rest, 0)), rest + divisor, rest)


@lowers("floor_divide")
def _floor_divide(call: Call, left: Value, right: _Operand) -> Value:
    if call.dtype != torch.int32:
        raise CompileError("only integers can be divided with rounding")
    return (hlo.convert(left, call.dtype) - _remainder(call, left, right)) / right


@lowers("clamp")
def _clamp(
    call: Call, x: Value, low: _Operand | None = None, high: _Operand | None = None
) -> Value:
    x = x if low is None else _binary("maximum", call, x, low)
    return x if high is None else _binary("minimum", call, x, high)


@lowers("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def _where(call: Call, condition: Value, chosen: _Operand, otherwise: _Operand) -> Value:
    return hlo.select(condition, hlo.convert(chosen, call.dtype), otherwise)


@lowers("masked_fill")
def _masked_fill(call: Call, x: Value, mask: Value, filling: _Operand) -> Value:
    return _where(call, mask, filling, x)


@lowers("relu")
def _relu(_: Call, x: Value) -> Value:
    return hlo.binary("maximum", x, 0)


@lowers("silu")
def _silu(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    return x * hlo.unary("logistic", x)


@lowers("softplus")
def _softplus(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    small = hlo.unary("exponential", hlo.unary("abs", x) * -1)
    # The chip has no log1p, and adding 1 would round a small number away.
    series = small * (small * (small * (small * -0.25 + 1 / 3) - 0.5) + 1)
    log1p = hlo.select(hlo.compare("LT", small, 0.03), series, hlo.unary("log", small + 1))
    return hlo.binary("maximum", x, 0) + log1p


@lowers("gelu")
def _gelu(_: Call, x: Value, approximate: str = "none") -> Value:
    x = hlo.convert(x, torch.float32)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 equals logistic(2u).
        return x * hlo.unary("logistic", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    t = hlo.constant(1, x.dtype) / (hlo.unary("abs", x) * (_ERFC_SCALE / math.sqrt(2)) + 1)
    series = t * _ERFC_TERMS[0]
    for term in _ERFC_TERMS[1:]:
        series = (series + term) * t
    # This is the normal distribution's mass beyond |x|.
    tail = series * hlo.unary("exponential", x * x * -0.5) * 0.5
    return x * hlo.select(hlo.compare("LT", x, 0), tail, hlo.constant(1, x.dtype) - tail)


@lowers("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy", "wait_tensor")
@lowers("to", "_to_copy", "type_as")
def _same(_: Call, x: Value, *__: Any, **___: Any) -> Value:
    return x


@lowers("view.default", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
def _reshape(call: Call, x: Value, *_: Any) -> Value:
    return hlo.reshape(x, call.shape)


@lowers("expand", "expand_as")
def _expand(call: Call, x: Value, *_: Any) -> Value:
    return hlo.broadcast(x, call.shape)


@lowers("permute")
def _permute(_: Call, x: Value, order: Sequence[int]) -> Value:
    return hlo.transpose(x, [axis % x.rank for axis in order])


@lowers("transpose", "mT")
def _transpose(_: Call, x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return hlo.transpose(x, order)


@lowers("t", "numpy_T")
def _reverse_axes(_: Call, x: Value) -> Value:
    return hlo.transpose(x, range(x.rank)[::-1])


@lowers("slice")
def _cut(
    _: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return hlo.cut(x, dim % x.rank, *slice(start, end, step).indices(x.shape[dim]))


@lowers("select")
def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return hlo.reshape(hlo.cut(x, dim % x.rank, index, index + 1), call.shape)


@lowers("unbind")
def _unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [_select(call, x, dim, index) for index in range(x.shape[dim])]


@lowers("split", "split_with_sizes")
def _split(_: Call, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        edges = [*range(0, length, sizes), length]
    else:
        edges = [0, *accumulate(sizes)]
    return [hlo.cut(x, dim % x.rank, start, stop) for start, stop in pairwise(edges)]


@lowers("chunk")
def _chunk(call: Call, x: Value, _: int, dim: int = 0) -> list[Value]:
    return _split(call, x, call.shape[dim], dim)


@lowers("cat")
def _concatenate(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return hlo.concatenate([hlo.convert(part, call.dtype) for part in parts], dim % len(call.shape))


@lowers("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    layer = hlo.resized(call.shape, dim % len(call.shape), 1)
    return _concatenate(call, [hlo.reshape(part, layer) for part in parts], dim)


@lowers("arange")
def _arange(call: Call, *bounds: Number, **_: Any) -> Value:
    """`bounds` are as for `range`."""
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    counted = hlo.convert(hlo.iota(call.shape, 0), _widened(call.dtype))
    counted = counted if step == 1 else counted * step
    return counted if start == 0 else counted + start


@lowers("full", "full_like", "new_full", "scalar_tensor")
def _full(call: Call, *arguments: Any, **_: Any) -> Value:
    return hlo.broadcast(hlo.constant(arguments[-1], call.dtype), call.shape)


@lowers("zeros", "zeros_like", "new_zeros")
def _zeros(call: Call, *_: Any, **__: Any) -> Value:
    return _full(call, 0)


@lowers("ones", "ones_like", "new_ones")
def _ones(call: Call, *_: Any, **__: Any) -> Value:
    return _full(call, 1)


@lowers("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    table, index = _as_rows(x, dim), _flat(index)
    width = table.shape[1]
    fields = {"gather_dimension_numbers": _GATHER_ROWS, "gather_slice_sizes": [1, width]}
    rows = Value("gather", (index.shape[0], width), x.dtype, (table, index), fields)
    return _from_rows(rows, dim, call.shape)


@lowers("index_copy", "index_copy_")
def _index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    """Where an index repeats, any of its rows may be the one that stays."""
    table = _as_rows(x, dim)
    old, new = hlo.parameter((), x.dtype), hlo.parameter((), x.dtype)
    operands = (table, _flat(index), _as_rows(source, dim))
    fields = {"scatter_dimension_numbers": _SCATTER_ROWS}
    rows = Value("scatter", table.shape, x.dtype, operands, fields, Function((old, new), new))
    return _from_rows(rows, dim, call.shape)


@lowers("gather")
def _gather(call: Call, x: Value, dim: int, index: Value) -> Value:
    """One masked sum for each column of `index`: the chip gathers single entries slowly."""
    axis = dim % x.rank
    if hlo.resized(x.shape, axis, 1) != hlo.resized(index.shape, axis, 1):
        raise CompileError("the index must match the tensor in every other axis")
    x = hlo.convert(x, _widened(call.dtype))
    places = hlo.iota(x.shape, axis)
    columns = [hlo.cut(index, axis, n, n + 1) for n in range(index.shape[axis])]
    kept = [hlo.select(hlo.compare("EQ", places, column), x, 0) for column in columns]
    return hlo.concatenate([hlo.reduce("add", each, [axis]) for each in kept], axis)


def _flat(index: Value) -> Value:
    return hlo.reshape(index, [math.prod(index.shape)])


def _axis_first(dim: int, rank: int) -> list[int]:
    return sorted(range(rank), key=lambda axis: axis != dim % rank)


def _as_rows(x: Value, dim: int) -> Value:
    x = hlo.transpose(x, _axis_first(dim, x.rank))
    return hlo.reshape(x, [x.shape[0], math.prod(x.shape[1:])])


def _from_rows(rows: Value, dim: int, shape: Shape) -> Value:
    order = _axis_first(dim, len(shape))
    moved = hlo.reshape(rows, [shape[axis] for axis in order])
    return hlo.transpose(moved, [order.index(axis) for axis in range(len(shape))])


@lowers("rms_norm")
def _rms_norm(
    call: Call, x: Value, over: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    x = hlo.convert(x, torch.float32)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normed = x * hlo.unary("rsqrt", _mean(x * x, over) + eps)
    return normed if weight is None else normed * weight


@lowers("layer_norm")
def _layer_norm(
    call: Call,
    x: Value,
    over: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    x = hlo.convert(x, torch.float32)
    normed = _rms_norm(call, x - _mean(x, over), over, weight, eps)
    return normed if bias is None else normed + bias


def _mean(x: Value, last_axes: Sequence[int]) -> Value:
    return hlo.reduce("add", x, range(x.rank - len(last_axes), x.rank)) / math.prod(last_axes)


def _factors(call: Call, left: Value, right: Value) -> tuple[Value, Value]:
    _require_floats(left, "a product")
    # Operands that were only widened go in narrow: the chip then multiplies at 16-bit speed and
    # still adds in float32, and no wide copy of a weight is made.
    sources = [each.operands[0] if each.opcode == "convert" else each for each in (left, right)]
    narrow = sources[0].dtype == sources[1].dtype in (torch.float16, torch.bfloat16)
    if narrow and call.dtype == torch.float32:
        left, right = sources
    return left, right


@lowers("linear")
def _linear(call: Call, x: Value, weight: Value) -> Value:
    """The product runs over the weight's last axis, so no transposed copy of it is made."""
    x, weight = _factors(call, x, weight)
    axes = {
        "lhs_contracting_dimensions": [x.rank - 1],
        "rhs_contracting_dimensions": [weight.rank - 1],
    }
    return Value("dot", call.shape, call.dtype, (x, weight), {"dot_dimension_numbers": axes})


@lowers("matmul", "mm.default", "bmm.default")
def _matmul(call: Call, left: Value, right: Value) -> Value:
    left, right = _factors(call, left, right)
    batch: Shape = ()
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
def _all_reduce(call: Call, x: Value, operation: str, group: str) -> Value:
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


@lowers("max.dim")
def _largest(call: Call, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """neuronx-cc takes neither XLA's `topk` nor a `reduce` of two operands, so we search.

    Ties go to the lowest index. A row with a NaN gives a NaN maximum and some index within the row.
    """
    axis = dim % x.rank
    peak = hlo.reduce("maximum", x, [axis])
    index = _first(hlo.compare("EQ", x, peak), axis)
    return [hlo.reshape(peak, call.shape), hlo.reshape(index, call.shape)]


@lowers("argmax")
def _argmax(call: Call, x: Value, dim: int, keepdim: bool = False) -> Value:
    return _largest(call, x, dim)[1]


@lowers("topk")
def _topk(
    call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """-inf comes out as the lowest finite number, since infinities make NaNs on the chip."""
    if not (largest and x.dtype.is_floating_point):
        raise CompileError("only the largest of floating-point numbers can be found")
    lowest = torch.finfo(x.dtype).min
    axis = dim % x.rank
    x = hlo.binary("maximum", x, lowest)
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
