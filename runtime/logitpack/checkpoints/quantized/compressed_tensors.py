"""compressed-tensors: integers or small floats, with scales by tensor, row, group or block."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from logitpack.checkpoints.bits import FLOAT4, unpack
from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import (
    FLOAT8S,
    FLOATS,
    SCALES,
    Blocks,
    Decoders,
    Parts,
    Read,
    float8_matrix,
    inconsistent,
    integer_matrix,
    scale_values,
    words,
)
from logitpack.checkpoints.quantized.fp8 import block_size
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix

_FORMATS = dict.fromkeys(
    ["dense", "mixed-precision", "mxfp8-quantized"]
    + [
        f"{kind}-quantized"
        for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
    ]
)
_INDICES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Scheme:
    targets: list[str]  # names of modules or of their classes, or patterns after "re:"
    bits: int
    is_float: bool
    symmetric: bool
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None for all


def decoders(config: Config) -> Decoders:
    config.choice("format", _FORMATS, "dense")
    if config.section("sparsity_config").get("format", "dense") != "dense":
        config.refuse("sparsity_config", "logitpack does not read sparse storage")
    # A transform of weights is already part of them. One of activations would have to be computed.
    if re.search(r"'location': '(?!weight_)", repr(config.get("transform_config"))):
        config.refuse("transform_config", "logitpack does not transform activations")
    schemes = []
    for name in config.section("config_groups"):
        group = config.nested("config_groups").nested(name)
        if group.get("weights"):
            schemes.append(_read_scheme(group))
    if schemes and config.get("format") == "dense":  # Its weights are yet to be rounded.
        config.refuse("format", "quantised weights must be saved with save_compressed=True")

    def decode(parts: Parts, ending: str) -> dict[str, Stored]:
        return _decode(parts, _scheme_for(parts.stem, schemes))

    return {".weight_scale": decode}


def _read_scheme(group: Config) -> _Scheme:
    group.choice("format", _FORMATS, "dense")
    weights = group.nested("weights")
    is_float = weights.choice("type", {"int": False, "float": True}, "int")
    bits = weights.size("num_bits", default=8)
    if bits > 8 or (is_float and bits not in (4, 8)):
        weights.refuse("num_bits", "logitpack reads integers of up to 8 bits, and floats of 4 or 8")
    size = None if weights.get("group_size") == -1 else weights.optional_size("group_size")
    blocks: dict[str, tuple[int | None, int | None]] = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, size),
        "tensor_group": (1, size),
        "block": block_size(weights, "block_structure") or (128, 128),
    }
    usual = "group" if size else "channel" if weights.get("group_size") else "tensor"
    block = weights.choice("strategy", blocks, usual)
    targets = group.get("targets")
    try:
        for target in targets:
            re.compile(target[3:] if target.startswith("re:") else "")
    except (AttributeError, TypeError, re.error):
        group.refuse("targets", "it must list names and regular expressions")
    return _Scheme(targets, bits, is_float, weights.flag("symmetric", True), block)


def _scheme_for(module: str, schemes: list[_Scheme]) -> _Scheme:
    """A module's own name counts before a pattern, and a pattern before its class."""
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = [t for t in sorted(by_target) if t.startswith("re:") and re.match(t[3:], module)]
    kind = "Embedding" if re.search(r"embed_(tokens|in)$|wte$", module) else "Linear"
    for target in (module, *patterns, kind):
        if target in by_target:
            return by_target[target]
    raise inconsistent(f"{module} is quantised, but is the target of none of the config_groups")


def _decode(parts: Parts, scheme: _Scheme) -> dict[str, Stored]:
    (rows, columns), weight = _take_weight(parts, scheme)
    height, width = scheme.block
    size = min(width or columns, columns)
    blocks = Blocks((rows, columns), height or rows, size)
    stored_scales = parts.take(".weight_scale", SCALES, *blocks.stored_shapes)
    divisor = groups = zeros = None
    if parts.has(".weight_global_scale"):
        divisor = parts.take(".weight_global_scale", FLOATS, (1,), ())
    if parts.has(".weight_g_idx"):
        groups = parts.take(".weight_g_idx", _INDICES, (columns,))
    if parts.has(".weight_zero_point") or not scheme.symmetric:
        zeros = _take_zeros(parts, scheme, blocks)

    def read() -> QuantizedMatrix:
        scales = blocks.by_row(scale_values(stored_scales()))
        scales = scales if divisor is None else scales / divisor().float()
        shifts = None if zeros is None else blocks.by_row(zeros())
        if not scheme.is_float:
            codes = weight()
            shifts = None if shifts is None else shifts + 2 ** (scheme.bits - 1)
            return integer_matrix(codes, scheme.bits, size, scales, shifts, groups and groups())
        if groups is not None or (shifts is not None and shifts.any()):
            raise inconsistent(f"{parts.stem} holds floats, yet has zero points or a g_idx")
        if scheme.bits == 8:
            return float8_matrix(weight(), size, scales)
        return QuantizedMatrix(codes=weight(), bits=4, group_size=size, scales=scales, table=FLOAT4)

    return parts.weight((rows, columns), read)


def _take_weight(parts: Parts, scheme: _Scheme) -> tuple[tuple[int, ...], Read]:
    """The matrix's shape, and its 8-bit floats or else its codes, which count from zero."""
    bits = scheme.bits
    if scheme.is_float and bits == 8:
        return parts.shape(".weight", 2), parts.take(".weight", FLOAT8S)
    if scheme.is_float:
        rows, width = parts.shape(".weight_packed", 2)
        pairs = parts.take(".weight_packed", [torch.uint8])
        return (rows, 2 * width), lambda: unpack(pairs(), 4, 2 * width)
    if parts.has(".weight_packed"):
        rows, columns = parts.take(".weight_shape", _INDICES, (2,))().tolist()
        packed = parts.take(".weight_packed", [torch.int32], (rows, words(columns, bits)))
        return (rows, columns), lambda: unpack(packed(), bits, columns)
    shape, signed = parts.shape(".weight", 2), parts.take(".weight", [torch.int8])

    def read() -> Tensor:
        codes: Tensor = signed().view(torch.uint8) + 2 ** (bits - 1)
        if int(codes.max()) >= 2**bits:
            raise inconsistent(f"{parts.stem}.weight has values of more than {bits} bits")
        return codes

    return shape, read


def _take_zeros(parts: Parts, scheme: _Scheme, blocks: Blocks) -> Read:
    """Signed zero points, one for each block. They may be packed along the rows."""
    (rows, groups), bits = blocks.grid, scheme.bits
    shapes = [*blocks.stored_shapes, (words(rows, bits), groups)]
    stored = parts.take(".weight_zero_point", [torch.int8, torch.int32, *FLOAT8S], *shapes)

    def read() -> Tensor:
        zeros = stored()
        if zeros.dtype == torch.int32 and zeros.ndim == 2:
            return unpack(zeros.T, bits, rows).T.float() - (1 << (bits - 1))
        return zeros.float()

    return read
