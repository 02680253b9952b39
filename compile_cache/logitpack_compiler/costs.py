"""The work in an HLO module, for one rank, counted without running it."""

import math
from dataclasses import dataclass
from typing import Any

from logitpack_compiler.hlo import ELEMENT_TYPES, HloModule

_ITEM_SIZES = {number: dtype.itemsize for dtype, number in ELEMENT_TYPES.items()}
# The tensor engine and the DMA engines do these, or they only say how to address a tensor.
_NOT_VECTOR_WORK = frozenset(
    {"parameter", "constant", "iota", "broadcast", "reshape", "transpose", "slice", "concatenate"}
    | {"copy", "tuple", "get-tuple-element", "dot", "gather", "scatter", "all-reduce"}
)


@dataclass(frozen=True)
class Cost:
    flops: int  # of matrix products alone, a multiply-add counting two
    bytes_read: int  # from parameters
    bytes_written: int  # to outputs
    bytes_all_reduced: int
    all_reduces: int
    vector_elements: int  # through element-wise operators, reductions and sorts, with no fusion


def count(code: bytes) -> Cost:
    """The bytes are the least that must move.

    A table counts only for what is sliced, gathered or scattered in place, and intermediate results
    are taken to stay on the chip.
    """
    module = HloModule.FromString(code)
    entry = next(each for each in module.computations if each.id == module.entry_computation_id)
    by_id = {each.id: each for each in entry.instructions}
    aliased = {sum(alias.output_shape_index) for alias in module.input_output_alias.entries}

    def origin(number: int) -> Any:
        found = by_id[number]
        return origin(found.operand_ids[0]) if found.opcode == "reshape" else found

    root = by_id[entry.root_id]
    results = list(map(origin, root.operand_ids if root.opcode == "tuple" else [root.id]))
    in_place = {
        each.id for n, each in enumerate(results) if n in aliased and each.opcode == "scatter"
    }
    read = {each.id: 0 for each in entry.instructions if each.opcode == "parameter"}
    flops = all_reduced = 0
    for each in entry.instructions:
        if each.opcode == "dot":
            left = by_id[each.operand_ids[0]].shape.dimensions
            summed = [left[axis] for axis in each.dot_dimension_numbers.lhs_contracting_dimensions]
            flops += 2 * math.prod(each.shape.dimensions) * math.prod(summed)
        all_reduced += _size(each) if each.opcode == "all-reduce" else 0
        for place, source in enumerate(map(origin, each.operand_ids)):
            untouched = each.opcode == "reshape" or (place == 0 and each.id in in_place)
            if source.id in read and not untouched:
                in_part = place == 0 and each.opcode in ("slice", "gather")
                read[source.id] += _size(each if in_part else source)

    return Cost(
        flops,
        sum(min(size, _size(by_id[number])) for number, size in read.items()),
        sum(_size(by_id[each.operand_ids[2]] if each.id in in_place else each) for each in results),
        all_reduced,
        sum(each.opcode == "all-reduce" for each in entry.instructions),
        sum(_vector_elements(each, by_id) for each in entry.instructions),
    )


def _vector_elements(instruction: Any, by_id: dict[int, Any]) -> int:
    if instruction.opcode in _NOT_VECTOR_WORK:
        return 0
    shape: list[int] = by_id[instruction.operand_ids[0]].shape.dimensions
    passes = 1
    if instruction.opcode == "sort":  # A merge sort moves every operand once at each level.
        levels = math.ceil(math.log2(shape[instruction.dimensions[0]]))
        passes = levels * len(instruction.operand_ids)
    return passes * math.prod(shape)


def _size(instruction: Any) -> int:
    entries: int = math.prod(instruction.shape.dimensions)
    return entries * _ITEM_SIZES[instruction.shape.element_type]
