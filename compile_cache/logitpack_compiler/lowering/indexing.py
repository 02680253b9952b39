"""Reads and writes by index. The chip faults on an index out of range, which XLA on a CPU hides."""

import math

from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import values as hlo
from logitpack_compiler.hlo.values import Function, Value
from logitpack_compiler.lowering.rules import Call, lowers, widened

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
