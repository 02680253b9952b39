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


@dataclass
class Cost:
    """The bytes are the least that must move.

    A table counts only for what is sliced, gathered or scattered in place, and intermediate results
    are taken to stay on the chip.
    """

    flops: int = 0  # Only matrix products count, and a multiply-add counts as two.
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_all_reduced: int = 0
    all_reduces: int = 0
    # These pass through element-wise operators, reductions and sorts, as if none were fused.
    vector_elements: int = 0


def count(code: bytes) -> Cost:
    module = HloModule.FromString(code)
    entry = next(each for each in module.computations if each.id == module.entry_computation_id)
    by_id = {each.id: each for each in entry.instructions}

    def before_reshapes(number: int) -> Any:
        found = by_id[number]
        return before_reshapes(found.operand_ids[0]) if found.opcode == "reshape" else found

    cost = Cost()
    root = by_id[entry.root_id]
    results = root.operand_ids if root.opcode == "tuple" else [root.id]
    # A lone result is not in a tuple, so its alias has no index.
    aliased = {(each.output_shape_index or [0])[0] for each in module.input_output_alias.entries}
    in_place = set()
    for number, result in enumerate(map(before_reshapes, results)):
        if number in aliased and result.opcode == "scatter":
            in_place.add(result.id)
        cost.bytes_written += _size(
            by_id[result.operand_ids[2]] if result.id in in_place else result
        )

    read = {each.id: 0 for each in entry.instructions if each.opcode == "parameter"}
    for each in entry.instructions:
        if each.opcode == "dot":
            left = by_id[each.operand_ids[0]].shape.dimensions
            summed = [left[axis] for axis in each.dot_dimension_numbers.lhs_contracting_dimensions]
            cost.flops += 2 * math.prod(each.shape.dimensions) * math.prod(summed)
        elif each.opcode == "all-reduce":
            cost.all_reduces += 1
            cost.bytes_all_reduced += _size(each)
        elif each.opcode not in _NOT_VECTOR_WORK:
            cost.vector_elements += _vector_elements(each, by_id[each.operand_ids[0]])
        for place, source in enumerate(map(before_reshapes, each.operand_ids)):
            is_untouched = each.opcode == "reshape" or (place == 0 and each.id in in_place)
            if source.id not in read or is_untouched:
                continue
            if place == 0 and each.opcode == "gather":  # A row is fetched each time it is listed.
                cost.bytes_read += _size(each)
            else:
                read[source.id] += _size(each if place == 0 and each.opcode == "slice" else source)
    cost.bytes_read += sum(min(size, _size(by_id[number])) for number, size in read.items())
    return cost


def _vector_elements(instruction: Any, first_operand: Any) -> int:
    shape: list[int] = first_operand.shape.dimensions
    if instruction.opcode != "sort":
        return math.prod(shape)
    # A merge sort moves every operand once at each level.
    levels = math.ceil(math.log2(shape[instruction.dimensions[0]]))
    return levels * len(instruction.operand_ids) * math.prod(shape)


def _size(instruction: Any) -> int:
    entries: int = math.prod(instruction.shape.dimensions)
    return entries * _ITEM_SIZES[instruction.shape.element_type]
