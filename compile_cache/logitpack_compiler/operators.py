"""The ATen operators that can be lowered: arithmetic, rearranging and indexing."""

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

# The table of ATen operators that can be lowered.
#
# A rule takes a `Call` and then the operator's own arguments, with values in place of tensors. It
# may answer in any type: the result is converted to the one that PyTorch gives.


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


# Arithmetic, comparisons and activations.


Operand = Value | Number

_BINARY = {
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
# Abramowitz and Stegun 7.1.26, highest power first: erfc within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _binary(opcode: str, call: Call, left: Operand, right: Operand) -> Value:
    # A Python number must not be rounded to 16 bits before it is used.
    has_number = not (isinstance(left, Value) and isinstance(right, Value))
    dtype = widened(call.dtype) if has_number else call.dtype
    return hlo.binary(opcode, hlo.convert(left, dtype), right)


def _unary(opcode: str, call: Call, x: Value) -> Value:
    return hlo.unary(opcode, hlo.convert(x, widened(call.dtype)))


def _compare(direction: str, _: Call, left: Value, right: Operand) -> Value:
    def example(x: Value) -> torch.Tensor:
        return torch.empty([1] * x.rank, dtype=x.dtype, device="meta")

    dtype = torch.result_type(example(left), example(right) if isinstance(right, Value) else right)
    return hlo.compare(direction, hlo.convert(left, dtype), right)


for _opcode, _names in _BINARY.items():
    lowers(*_names)(partial(_binary, _opcode))
for _opcode, _names in _UNARY.items():
    lowers(*_names)(partial(_unary, _opcode))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(partial(_compare, _name.upper()))


@lowers("add")
def add(call: Call, left: Value, right: Operand) -> Value:
    return _binary("or" if call.dtype == torch.bool else "add", call, left, right)


@lowers("sub")
def subtract(call: Call, left: Value, right: Operand) -> Value:
    return _binary("subtract", call, left, right)


@lowers("rsub")
def subtract_from(call: Call, right: Value, left: Operand) -> Value:
    return _binary("subtract", call, left, right)


@lowers("neg")
def negate(_: Call, x: Value) -> Value:
    return x * -1


@lowers("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return _binary("divide", call, 1, x)


@lowers("remainder")
def remainder(call: Call, left: Value, right: Operand) -> Value:
    """PyTorch's has the sign of the divisor, and HLO's that of the dividend."""
    rest = _binary("remainder", call, left, right)
    divisor = hlo.convert(right, rest.dtype)
    opposed = hlo.compare("NE", hlo.compare("LT", rest, 0), hlo.compare("LT", divisor, 0))
    return hlo.select(hlo.binary("and", opposed, hlo.compare("NE", rest, 0)), rest + divisor, rest)


@lowers("floor_divide")
def floor_divide(call: Call, left: Value, right: Operand) -> Value:
    if call.dtype != torch.int32:
        raise CompileError("only integers can be divided with rounding")
    return (hlo.convert(left, call.dtype) - remainder(call, left, right)) / right


@lowers("clamp")
def clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else _binary("maximum", call, x, low)
    return x if high is None else _binary("minimum", call, x, high)


@lowers("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(call: Call, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return hlo.select(condition, hlo.convert(chosen, call.dtype), otherwise)


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, filling: Operand) -> Value:
    return where(call, mask, filling, x)


@lowers("to", "_to_copy", "type_as")
def cast(_: Call, x: Value, *__: Any, **___: Any) -> Value:
    return x


@lowers("relu")
def relu(_: Call, x: Value) -> Value:
    return hlo.binary("maximum", x, 0)


@lowers("silu")
def silu(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    return x * hlo.unary("logistic", x)


@lowers("softplus")
def softplus(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    small = hlo.unary("exponential", hlo.unary("abs", x) * -1)
    # The chip has no log1p, and adding 1 would round a small number away.
    series = small * (small * (small * (small * -0.25 + 1 / 3) - 0.5) + 1)
    log1p = hlo.select(hlo.compare("LT", small, 0.03), series, hlo.unary("log", small + 1))
    return hlo.binary("maximum", x, 0) + log1p


@lowers("gelu")
def gelu(_: Call, x: Value, approximate: str = "none") -> Value:
    x = hlo.convert(x, torch.float32)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is logistic(2u)
        return x * hlo.unary("logistic", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    t = hlo.constant(1, x.dtype) / (hlo.unary("abs", x) * (_ERFC_SCALE / math.sqrt(2)) + 1)
    series = t * _ERFC_TERMS[0]
    for term in _ERFC_TERMS[1:]:
        series = (series + term) * t
    tail = series * hlo.unary("exponential", x * x * -0.5) * 0.5  # of the normal, beyond |x|
    return x * hlo.select(hlo.compare("LT", x, 0), tail, hlo.constant(1, x.dtype) - tail)


# Operators that make tensors or rearrange them.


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


# Reads and writes by index. The chip faults on an index out of range, which XLA on a CPU hides.


# Both move whole rows of a matrix, the form that transformers-neuronx uses.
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


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    table, index = _as_rows(x, dim), _flat(index)
    width = table.shape[1]
    fields = {"gather_dimension_numbers": _GATHER_ROWS, "gather_slice_sizes": [1, width]}
    rows = Value("gather", (index.shape[0], width), x.dtype, (table, index), fields)
    return _from_rows(rows, dim, call.shape)


@lowers("index_copy", "index_copy_")
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    """Where an index repeats, any of its rows may be the one that stays."""
    table, old, new = _as_rows(x, dim), hlo.parameter((), x.dtype), hlo.parameter((), x.dtype)
    operands = (table, _flat(index), _as_rows(source, dim))
    fields = {"scatter_dimension_numbers": _SCATTER_ROWS}
    rows = Value("scatter", table.shape, x.dtype, operands, fields, Function((old, new), new))
    return _from_rows(rows, dim, call.shape)


@lowers("gather")
def gather(call: Call, x: Value, dim: int, index: Value) -> Value:
    """One masked sum for each column of `index`: the chip gathers single entries slowly."""
    axis = dim % x.rank
    if hlo.resized(x.shape, axis, 1) != hlo.resized(index.shape, axis, 1):
        raise CompileError("the index must match the tensor in every other axis")
    x, places = hlo.convert(x, widened(call.dtype)), hlo.iota(x.shape, axis)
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


def _from_rows(rows: Value, dim: int, shape: hlo.Shape) -> Value:
    order = _axis_first(dim, len(shape))
    moved = hlo.reshape(rows, [shape[axis] for axis in order])
    return hlo.transpose(moved, [order.index(axis) for axis in range(len(shape))])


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
