"""Builds XLA's HLO and writes its bytes, keeping to operators known to work on Inferentia2.

A `Value` is one instruction, and `write_module` turns values into an `HloModuleProto`. The bytes
depend on the computation alone: order, ids and names all come from one walk back from the results.
Ids are small and unique in the module, as `neuronx-cc` requires.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from logitpack_compiler.errors import CompileError

Shape = tuple[int, ...]
Number = bool | int | float
_Message = dict[str, Any]

# Each of these is emitted by transformers-neuronx, which shipped on Inferentia2, or by AWS's nkipy.
OPCODES = frozenset(
    {"parameter", "constant", "iota", "broadcast", "reshape", "transpose", "slice", "concatenate"}
    | {"convert", "copy", "tuple", "get-tuple-element", "compare", "select", "and", "or", "not"}
    | {"add", "subtract", "multiply", "divide", "remainder", "maximum", "minimum", "abs"}
    | {"floor", "exponential", "log", "sqrt", "rsqrt", "logistic", "tanh", "sine", "cosine"}
    | {"dot", "reduce", "gather", "scatter", "sort", "all-reduce"}
)

ELEMENT_TYPES = {
    torch.bool: 1,
    torch.int8: 2,  # Only weights have it, and they are converted before any arithmetic.
    torch.int32: 4,
    torch.float16: 10,
    torch.float32: 11,
    torch.bfloat16: 16,
}
_LITERAL_FIELDS = {
    torch.bool: "preds",
    torch.int32: "s32s",
    torch.float16: "f16s",
    torch.float32: "f32s",
    torch.bfloat16: "bf16s",
}
_TUPLE = 13
_MUST_ALIAS = 2

# This is the part of OpenXLA's hlo.proto and xla_data.proto that we write. Each field has its
# number and its type, which ends in * if it is repeated. Enums are declared as integers and maps as
# lists of pairs, which are the same on the wire.
_MESSAGES = {
    "Module": {
        "name": (1, "string"),
        "entry_computation_name": (2, "string"),
        "computations": (3, "Computation*"),
        "host_program_shape": (4, "ProgramShape"),
        "entry_computation_id": (6, "int64"),
        "input_output_alias": (8, "Aliases"),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, "Instruction*"),
        "program_shape": (4, "ProgramShape"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "literal": (8, "Literal"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "dimensions": (14, "int64*"),
        "slice_dimensions": (17, "Slice*"),
        "dot_dimension_numbers": (30, "Dot"),
        "gather_dimension_numbers": (33, "Gather"),
        "gather_slice_sizes": (34, "int64*"),
        "id": (35, "int64"),
        "operand_ids": (36, "int64*"),
        "called_computation_ids": (38, "int64*"),
        "scatter_dimension_numbers": (48, "Scatter"),
        "replica_groups": (49, "ReplicaGroup*"),
        "is_stable": (60, "bool"),
        "comparison_direction": (63, "string"),
        "frontend_attributes": (68, "Attributes"),
    },
    "Shape": {
        "element_type": (2, "int32"),
        "dimensions": (3, "int64*"),
        "tuple_shapes": (4, "Shape*"),
        "layout": (5, "Layout"),
        "is_dynamic_dimension": (6, "bool*"),
    },
    "Layout": {
        "minor_to_major": (1, "int64*"),
        "tail_padding_alignment_in_elements": (16, "int64"),
    },
    "ProgramShape": {
        "parameters": (1, "Shape*"),
        "result": (2, "Shape"),
        "parameter_names": (3, "string*"),
    },
    "Literal": {
        "shape": (1, "Shape"),
        "preds": (2, "bool*"),
        "s32s": (4, "int32*"),
        "f32s": (8, "float*"),
        "f16s": (11, "bytes"),
        "bf16s": (13, "bytes"),
    },
    "Slice": {"start": (1, "int64"), "limit": (2, "int64"), "stride": (3, "int64")},
    "Dot": {
        "lhs_contracting_dimensions": (1, "int64*"),
        "rhs_contracting_dimensions": (2, "int64*"),
        "lhs_batch_dimensions": (3, "int64*"),
        "rhs_batch_dimensions": (4, "int64*"),
    },
    "Gather": {
        "offset_dims": (1, "int64*"),
        "collapsed_slice_dims": (2, "int64*"),
        "start_index_map": (3, "int64*"),
        "index_vector_dim": (4, "int64"),
    },
    "Scatter": {
        "update_window_dims": (1, "int64*"),
        "inserted_window_dims": (2, "int64*"),
        "scatter_dims_to_operand_dims": (3, "int64*"),
        "index_vector_dim": (4, "int64"),
    },
    "ReplicaGroup": {"replica_ids": (1, "int64*")},
    "Attributes": {"map": (1, "Attribute*")},
    "Attribute": {"key": (1, "string"), "value": (2, "string")},
    "Aliases": {"entries": (1, "Alias*")},
    "Alias": {
        "output_shape_index": (1, "int64*"),
        "parameter_number": (2, "int64"),
        "kind": (4, "int32"),
    },
}


def _declare_module() -> Any:
    """It has a pool of its own, so that it cannot clash with the copies in AWS's packages."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", package="hlo", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelling) in fields.items():
            kind = spelling.removesuffix("*")
            field = message.field.add(name=name, number=number)
            field.label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".hlo.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("hlo.Module"))


HloModule = _declare_module()


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    opcode: str
    shape: Shape
    dtype: torch.dtype
    operands: tuple["Value", ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)  # They go into the instruction's message.
    calls: "Function | None" = None

    def __post_init__(self) -> None:
        if self.opcode not in OPCODES:
            raise CompileError(f"the HLO operator {self.opcode} is not known to work on the chip")
        if self.dtype not in ELEMENT_TYPES:
            raise CompileError(f"the chip has no {self.dtype}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __add__(self, other: "Value | Number") -> "Value":
        return binary("add", self, other)

    def __sub__(self, other: "Value | Number") -> "Value":
        return binary("subtract", self, other)

    def __mul__(self, other: "Value | Number") -> "Value":
        return binary("multiply", self, other)

    def __truediv__(self, other: "Value | Number") -> "Value":
        return binary("divide", self, other)


@dataclass(frozen=True, eq=False)
class Function:
    parameters: tuple[Value, ...]
    root: Value


def parameter(shape: Sequence[int], dtype: torch.dtype) -> Value:
    return Value("parameter", tuple(shape), dtype)


def constant(numbers: Number | torch.Tensor, dtype: torch.dtype) -> Value:
    if dtype == torch.int8:
        raise CompileError("int8 is only stored; convert it before computing with it")
    if dtype not in _LITERAL_FIELDS:
        raise CompileError(f"the chip has no {dtype}")
    wide = torch.as_tensor(numbers, dtype=torch.float64, device="cpu")
    exact = wide.to(dtype)
    if dtype == torch.int32 and not torch.equal(exact.double(), wide.trunc()):
        raise CompileError(f"{numbers} does not fit the chip's 32-bit integers")
    flat = exact.reshape(-1)
    # The schema holds 16-bit numbers as raw bytes.
    stored = bytes(flat.view(torch.uint8)) if dtype.itemsize == 2 else flat.tolist()
    literal = {_LITERAL_FIELDS[dtype]: stored}
    return Value("constant", tuple(exact.shape), dtype, fields={"literal": literal})


def iota(shape: Shape, axis: int) -> Value:
    return Value("iota", shape, torch.int32, fields={"dimensions": [axis]})


def convert(x: Value | Number, dtype: torch.dtype) -> Value:
    if not isinstance(x, Value):
        return constant(x, dtype)
    if x.dtype == dtype:
        return x
    return compare("NE", x, 0) if dtype == torch.bool else Value("convert", x.shape, dtype, (x,))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    x = x.operands[0] if x.opcode == "reshape" else x
    return x if x.shape == tuple(shape) else Value("reshape", tuple(shape), x.dtype, (x,))


def transpose(x: Value, order: Sequence[int]) -> Value:
    if x.opcode == "transpose":
        x, order = x.operands[0], [x.fields["dimensions"][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return Value("transpose", shape, x.dtype, (x,), {"dimensions": list(order)})


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """By NumPy's rule. HLO only adds axes, so those that stretch are dropped first."""
    if x.shape == tuple(shape):
        return x
    axes = enumerate(x.shape, start=len(shape) - x.rank)
    kept = [axis for axis, size in axes if size == shape[axis]]
    x = reshape(x, [shape[axis] for axis in kept])
    return Value("broadcast", tuple(shape), x.dtype, (x,), {"dimensions": kept})


def cut(x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
    shape = resized(x.shape, axis, len(range(start, stop, step)))
    if shape == x.shape:
        return x
    ranges = [{"start": 0, "limit": size, "stride": 1} for size in x.shape]
    ranges[axis] = {"start": start, "limit": max(start, stop), "stride": step}
    return Value("slice", shape, x.dtype, (x,), {"slice_dimensions": ranges})


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if math.prod(part.shape)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Value("concatenate", shape, parts[0].dtype, tuple(parts), {"dimensions": [axis]})


def unary(opcode: str, x: Value) -> Value:
    return Value(opcode, x.shape, x.dtype, (x,))


def binary(opcode: str, left: Value, right: Value | Number) -> Value:
    operands = _aligned(left, convert(right, left.dtype))
    return Value(opcode, operands[0].shape, left.dtype, operands)


def compare(direction: str, left: Value, right: Value | Number) -> Value:
    operands = _aligned(left, convert(right, left.dtype))
    fields = {"comparison_direction": direction}
    return Value("compare", operands[0].shape, torch.bool, operands, fields)


def select(condition: Value, chosen: Value, otherwise: Value | Number) -> Value:
    operands = _aligned(condition, chosen, convert(otherwise, chosen.dtype))
    return Value("select", operands[0].shape, chosen.dtype, operands)


def reducer(opcode: str, dtype: torch.dtype) -> Function:
    left, right = parameter((), dtype), parameter((), dtype)
    return Function((left, right), binary(opcode, left, right))


def reduce(opcode: str, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes stay, with size 1."""
    operands = (x, constant(_neutral(opcode, x.dtype), x.dtype))
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    fields = {"dimensions": sorted(axes)}
    reduced = Value("reduce", shape, x.dtype, operands, fields, reducer(opcode, x.dtype))
    return reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _aligned(*operands: Value) -> tuple[Value, ...]:
    shapes = {each.shape for each in operands if each.shape} or {()}
    shape = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    return tuple(broadcast(each, shape) for each in operands)


def _neutral(opcode: str, dtype: torch.dtype) -> Number:
    if opcode == "maximum":
        return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    if opcode == "minimum":
        return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    return {"add": 0, "or": False, "and": True}[opcode]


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
    # Each result needs a buffer of its own, so a parameter is copied.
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
        module.input_output_alias.entries.add(
            output_shape_index=[result] if is_tuple else [],
            parameter_number=number,
            kind=_MUST_ALIAS,
        )
    code: bytes = module.SerializeToString(deterministic=True)
    return code


class _Writer:
    def __init__(self) -> None:
        self.computations: list[_Message] = []  # A callee comes before its callers.
        self._ids = itertools.count()
        self._callee_ids: dict[str, int] = {}

    def computation(self, function: Function, is_entry: bool = False) -> _Message:
        instructions: list[_Message] = []
        ids: dict[Value, int] = {}
        written: dict[str, int] = {}  # Equal instructions are written once, and share an id.

        def add(message: _Message) -> int:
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
                    if results[n] in results[:n]:  # A repeated result needs its own buffer too.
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

    def _message(self, value: Value, ids: Mapping[Value, int]) -> _Message:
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
        if description not in self._callee_ids:
            self._callee_ids[description] = self.computation(function)["id"]
        return self._callee_ids[description]


def _shape(value: Value) -> _Message:
    if value.opcode in ("tuple", "sort"):
        return {"element_type": _TUPLE, "tuple_shapes": [_shape(each) for each in value.operands]}
    return {
        "element_type": ELEMENT_TYPES[value.dtype],
        "dimensions": value.shape,
        "is_dynamic_dimension": [False] * value.rank,
        "layout": {
            "minor_to_major": list(reversed(range(value.rank))),
            "tail_padding_alignment_in_elements": 1,
        },
    }


def _attribute(key: str, value: str) -> _Message:
    return {"frontend_attributes": {"map": [{"key": key, "value": value}]}}
