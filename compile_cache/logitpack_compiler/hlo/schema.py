"""The part of OpenXLA's `hlo.proto` and `xla_data.proto` that we write.

It lives in a pool of its own, so it cannot clash with the copies in AWS's packages. Enums are
declared as integers and maps as lists of pairs, which are the same on the wire.
"""

from typing import Any

import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ELEMENT_TYPES = {
    torch.bool: 1,
    torch.int8: 2,  # only for weights, which are converted before any arithmetic
    torch.int32: 4,
    torch.float16: 10,
    torch.float32: 11,
    torch.bfloat16: 16,
}
TUPLE = 13
MUST_ALIAS = 2

# message: {field: (number, type)}, where a type that ends in * is repeated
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
