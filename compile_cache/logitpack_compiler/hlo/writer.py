"""Turns values into the bytes of an `HloModuleProto`.

The bytes depend on the computation alone: order, ids and names all come from one walk back from
the results. Ids are small and unique in the module, as `neuronx-cc` requires.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from logitpack_compiler.hlo.schema import ELEMENT_TYPES, MUST_ALIAS, TUPLE, HloModule
from logitpack_compiler.hlo.values import Function, Value, unary

Message = dict[str, Any]


def walk(results: Sequence[Value]) -> Iterator[Value]:
    """Every value that `results` depend on, once, operands first."""
    seen: set[Value] = set()
    stack = [(result, False) for result in reversed(results)]
    while stack:
        value, operands_done = stack.pop()
        if operands_done:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.operands))


def write_module(
    parameters: Sequence[Value], results: Sequence[Value], aliases: Mapping[int, int]
) -> bytes:
    """`aliases` maps the number of a result to that of the parameter whose memory it takes."""
    # Each result needs a buffer of its own, so none may be a parameter or come twice.
    outputs = [unary("copy", each) if each.opcode == "parameter" else each for each in results]
    is_tuple = len(outputs) > 1
    root = Value("tuple", (), torch.bool, tuple(outputs)) if is_tuple else outputs[0]
    writer = _Writer()
    entry = writer.computation(Function(tuple(parameters), root), is_entry=True)
    module = HloModule(
        name="graph",
        computations=writer.computations,
        entry_computation_name=entry["name"],
        entry_computation_id=entry["id"],
        host_program_shape=entry["program_shape"],
    )
    for result, number in aliases.items():
        entries = module.input_output_alias.entries
        entries.add(
            output_shape_index=[result] * is_tuple, parameter_number=number, kind=MUST_ALIAS
        )
    code: bytes = module.SerializeToString(deterministic=True)
    return code


class _Writer:
    def __init__(self) -> None:
        self.computations: list[Message] = []  # callees before callers
        self._ids = itertools.count()
        self._callees: dict[str, int] = {}  # by description

    def computation(self, function: Function, is_entry: bool = False) -> Message:
        instructions: list[Message] = []
        ids: dict[Value, int] = {}
        written: dict[str, int] = {}  # by description, so that equal instructions are written once

        def add(message: Message) -> int:
            number = next(self._ids)
            instructions.append(message | {"id": number, "name": f"{message['opcode']}.{number}"})
            return number

        names = [f"input{number}" for number in range(len(function.parameters))]
        for number, value in enumerate(function.parameters):
            named = _attribute("neff_input_names", names[number]) if is_entry else {}
            ids[value] = add(self._message(value, ids) | {"parameter_number": number} | named)
        for value in walk([function.root]):
            if value in ids:
                continue
            message = self._message(value, ids)
            if value.opcode == "tuple":
                results = message["operand_ids"]
                for n, shape in enumerate(message["shape"]["tuple_shapes"]):
                    if results[n] in results[:n]:
                        copy = {"opcode": "copy", "shape": shape, "operand_ids": [results[n]]}
                        results[n] = add(copy)
            if is_entry and value is function.root:
                count = len(value.operands) if value.opcode == "tuple" else 1
                outputs = ",".join(f"output{n}" for n in range(count))
                message |= _attribute("neff_output_names", outputs)
            description = repr(message)
            if description not in written:
                written[description] = add(message)
            ids[value] = written[description]

        number = next(self._ids)
        computation = {
            "id": number,
            "name": f"{'main' if is_entry else 'callee'}.{number}",
            "instructions": instructions,
            "root_id": ids[function.root],
            "program_shape": {
                "parameters": [_shape(each) for each in function.parameters],
                "parameter_names": names,
                "result": _shape(function.root),
            },
        }
        self.computations.append(computation)
        return computation

    def _message(self, value: Value, ids: Mapping[Value, int]) -> Message:
        operand_ids = [ids[operand] for operand in value.operands]
        message = {"opcode": value.opcode, "shape": _shape(value), "operand_ids": operand_ids}
        message |= value.fields
        if value.opcode == "constant":
            message["literal"] = value.fields["literal"] | {"shape": _shape(value)}
        if value.calls is not None:
            message["called_computation_ids"] = [self._callee(value.calls, value.opcode)]
        return message

    def _callee(self, function: Function, caller: str) -> int:
        """A callee is one instruction on its parameters, so that and their types identify it."""
        types = [each.dtype for each in function.parameters]
        description = repr((caller, types, function.root.opcode, function.root.fields))
        if description not in self._callees:
            self._callees[description] = self.computation(function)["id"]
        return self._callees[description]


def _shape(value: Value) -> Message:
    if value.opcode in ("tuple", "sort"):
        return {"element_type": TUPLE, "tuple_shapes": [_shape(each) for each in value.operands]}
    return {
        "element_type": ELEMENT_TYPES[value.dtype],
        "dimensions": value.shape,
        "is_dynamic_dimension": [False] * value.rank,
        "layout": {
            "minor_to_major": list(reversed(range(value.rank))),
            "tail_padding_alignment_in_elements": 1,
        },
    }


def _attribute(key: str, value: str) -> Message:
    return {"frontend_attributes": {"map": [{"key": key, "value": value}]}}
