"""Reads checkpoints whose config.json has a `quantization_config`.

A quantised matrix is stored as several tensors. Each method has decoders, which put those together
as one `QuantizedMatrix`, under the name that the matrix had before it was quantised.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil, gcd
from typing import Any

import torch
from torch import Tensor

from logitpack.checkpoints.files import LazyTensor
from logitpack.checkpoints.quantized.parts import (
    FLOAT4,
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
    planes,
    scale_values,
    unpack,
    words,
)
from logitpack.families import text_settings
from logitpack.families.config import Config, is_list_of
from logitpack.layers.quantization import QuantizedMatrix

# These serve to round activations and the KV cache, which we leave unrounded.
_ACTIVATION_SCALES = (
    "activation_scale",
    "input_scale_ub",
    ".kv_scale",
    *(
        f".{what}_{kind}"
        for what in ("input", "output", "q", "k", "v")
        for kind in ("scale", "global_scale", "zero_point")
    ),
)
_GPTQ_ZERO_SHIFTS = {"gptq": 1, "gptq_v2": 0}  # The older format stores each zero less one.
_GPTQ_BITS = (2, 3, 4, 8)
# Each stored tensor holds these projections, whose rows alternate.
_MXFP4_PROJECTIONS = {".gate_up_proj": ("gate_proj", "up_proj"), ".down_proj": ("down_proj",)}
_COMPRESSED_KINDS = ("mxfp8", "int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
_COMPRESSED_FORMATS = dict.fromkeys(
    ["dense", "mixed-precision", *(f"{kind}-quantized" for kind in _COMPRESSED_KINDS)]
)
_INDICES = (torch.int32, torch.int64)


def decoders_for(config: Mapping[str, Any]) -> Decoders:
    """There are none for a checkpoint that is not quantised. A method that we lack is refused."""
    outer = Config(text_settings(config))
    if outer.get("quantization"):
        outer.refuse("quantization", "MLX's format is not supported; use the GGUF or the original")
    key = "compression_config" if outer.get("compression_config") else "quantization_config"
    if not (settings := outer.section(key)):
        return {}
    own = Config(settings, within=f"{key}.")
    if "load_in_8bit" in settings:  # The earliest of these configs name no method.
        own.assume(quant_method="bitsandbytes")
    methods = {
        "awq": _awq_decoders,
        "bitsandbytes": _bitsandbytes_decoders,
        "compressed-tensors": _compressed_tensors_decoders,
        "fbgemm_fp8": _fp8_decoders,
        "fp8": _fp8_decoders,
        "gptq": _gptq_decoders,
        "mxfp4": _mxfp4_decoders,
    }
    return own.choice("quant_method", methods, "")(own)


def decoded(tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """The tensors that `tensors` stand for. Matrices that were left in floats pass through."""
    if not (decoders := decoders_for(config)):
        return dict(tensors)
    rest = {name: each for name, each in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    matrices: dict[str, LazyTensor] = {}
    for name in list(rest):
        if ending := next(filter(name.endswith, decoders), None):
            parts = Parts(name.removesuffix(ending), rest)
            matrices |= decoders[ending](parts, ending)
    if repeated := matrices.keys() & rest.keys():
        raise inconsistent(f"{min(repeated)} is stored both quantised and plain")
    return rest | matrices


def _gptq_decoders(config: Config) -> Decoders:
    """Integers packed along the inputs, with a scale and a zero for each group of inputs."""
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    shift = config.choice(key, _GPTQ_ZERO_SHIFTS, "gptq")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if config.get(key):
            config.refuse(key, "logitpack reads only plain GPTQ")
    if (usual_bits := config.size("bits")) not in _GPTQ_BITS:
        config.refuse("bits", "logitpack reads 2, 3, 4 or 8")
    usual_size = None if config.get("group_size") == -1 else config.size("group_size", default=128)
    symmetric = config.flag("sym", False) and not config.get("dynamic")

    def decode(parts: Parts, ending: str) -> dict[str, LazyTensor]:
        height, rows = parts.shape(".qweight", 2)
        bits, size = usual_bits, usual_size
        if config.get("dynamic"):  # Modules then have settings of their own, which shapes reveal.
            bits = parts.shape(".qzeros", 2)[1] * 32 // rows
            if bits not in _GPTQ_BITS:
                raise inconsistent(f"{parts.stem}.qzeros holds numbers of {bits} bits")
            size = ceil(height * 32 // bits / parts.shape(".scales", 2)[0])
        if bits == 3 and shift and not symmetric and "gptqmodel" in repr(config.get("meta")):
            config.refuse(
                "meta",
                "GPTQModel's releases store 3-bit zeros in differing ways unless they are "
                "symmetric; save the model in its gptq_v2 format",
            )
        columns = height * 32 // bits
        size = min(size or columns, columns)
        count = ceil(columns / size)
        packed = parts.take(".qweight", [torch.int32])
        packed_zeros = parts.take(".qzeros", [torch.int32], (count, words(rows, bits)))
        scales = parts.take(".scales", FLOATS, (count, rows))
        groups = None
        if parts.has(".g_idx") or (config.get("desc_act") and count > 1):
            groups = parts.take(".g_idx", _INDICES, (columns,))

        def read() -> QuantizedMatrix:
            codes = unpack(packed().T, bits, columns)
            zeros = _gptq_zeros(packed_zeros(), bits, rows, shift)
            if symmetric and (zeros != 2 ** (bits - 1)).any():
                raise inconsistent(
                    f"the config sets sym, but {parts.stem}.qzeros does not hold the middle code; "
                    "check sym and checkpoint_format"
                )
            return integer_matrix(codes, bits, size, scales().T, zeros.T, groups)

        return parts.weight((rows, columns), read)

    return {".qweight": decode}


def _gptq_zeros(packed: Tensor, bits: int, count: int, shift: int) -> Tensor:
    """GPTQModel subtracts the shift from whole words, so a zero of 0 borrows from its neighbour."""
    if bits == 3:  # These straddle words, and are shifted one by one.
        return (unpack(packed, bits, count) + shift) & 7
    in_every_field = shift * (2**32 - 1) // (2**bits - 1)
    return unpack(packed + in_every_field, bits, count)


def _awq_decoders(config: Config) -> Decoders:
    """4-bit integers packed along the outputs, with a scale and a zero for each group."""
    for key in ("version", "format", "checkpoint_format"):
        if str(config.get(key) or "gemm").lower() != "gemm":
            config.refuse(key, "logitpack reads only AWQ's gemm layout")
    if config.get("backend") == "llm-awq":
        config.refuse("backend", "logitpack reads only AWQ's gemm layout")
    if config.size("bits", "w_bit", default=4) != 4:
        config.refuse("bits", "logitpack reads only 4-bit AWQ")
    by_row = config.get("group_size") == -1
    group_size = None if by_row else config.size("group_size", "q_group_size", default=128)

    def decode(parts: Parts, ending: str) -> dict[str, LazyTensor]:
        columns, width = parts.shape(".qweight", 2)
        size = min(group_size or columns, columns)
        count = ceil(columns / size)
        codes = parts.take(".qweight", [torch.int32])
        zeros = parts.take(".qzeros", [torch.int32], (count, width))
        scales = parts.take(".scales", FLOATS, (count, 8 * width))

        def read() -> QuantizedMatrix:
            return integer_matrix(_unpack_awq(codes()), 4, size, scales().T, _unpack_awq(zeros()))

        return parts.weight((8 * width, columns), read)

    return {".qweight": decode}


def _unpack_awq(packed: Tensor) -> Tensor:
    """[n, outputs / 8] to [outputs, n]. An int32 holds outputs in the order 0 2 4 6 1 3 5 7."""
    stored: Tensor = planes(packed.contiguous().view(torch.uint8), 4, 1).unflatten(1, (-1, 2, 4))
    return stored.permute(1, 3, 2, 0).reshape(-1, len(packed))


def _bitsandbytes_decoders(config: Config) -> Decoders:
    """int8 with a scale for each row, or 4-bit codes into a table such as NF4."""
    states = (f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return {".SCB": _decode_bnb_int8} | dict.fromkeys(states, _decode_bnb_4bit)


def _decode_bnb_int8(parts: Parts, ending: str) -> dict[str, LazyTensor]:
    rows, columns = parts.shape(".weight", 2)
    weight, absmax = parts.take(".weight", [torch.int8]), parts.take(".SCB", FLOATS, (rows,))
    if parts.has(".weight_format") and parts.take(".weight_format", [torch.uint8])().any():
        raise inconsistent(f"{parts.stem}.weight_format is a GPU's tiled layout, not rows")

    def read() -> QuantizedMatrix:
        codes, scales = weight().view(torch.uint8) ^ 128, absmax().float()[:, None] / 127
        return integer_matrix(codes, 8, columns, scales)

    return parts.weight((rows, columns), read)


def _decode_bnb_4bit(parts: Parts, ending: str) -> dict[str, LazyTensor]:
    text = parts.take(ending, [torch.uint8])().numpy().tobytes()
    try:
        state = json.loads(text)
        (rows, columns), block = state["shape"], state["blocksize"]
        nested_block = state.get("nested_blocksize", 1)
        offset = float(state.get("nested_offset", 0))
        if not all(type(n) is int and n > 0 for n in (rows, columns, block, nested_block)):
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise inconsistent(f"{parts.stem}{ending} does not describe a matrix") from None
    entries, blocks = rows * columns, ceil(rows * columns / block)
    # For sharded training, the same bytes may be stored under a float type.
    packed = parts.take(".weight", [torch.uint8, *FLOATS])
    table = parts.take(".weight.quant_map", FLOATS, (16,))
    if "nested_blocksize" in state:
        absmax = _nested_absmax(parts, blocks, nested_block, offset)
    else:
        absmax = parts.take(".weight.absmax", FLOATS, (blocks,))

    def read() -> QuantizedMatrix:
        raw = packed().flatten().view(torch.uint8)
        if len(raw) != ceil(entries / 2):
            raise inconsistent(f"{parts.stem}.weight does not hold {rows} x {columns} codes")
        codes = torch.stack([raw >> 4, raw & 15], 1).flatten()[:entries].view(rows, columns)
        # Blocks run on from one row into the next, so a group is what divides both.
        size = gcd(block, columns)
        scales = absmax().float().repeat_interleave(block // size)[: entries // size].view(rows, -1)
        levels = table().float()
        return QuantizedMatrix(codes=codes, bits=4, group_size=size, scales=scales, table=levels)

    return parts.weight((rows, columns), read)


def _nested_absmax(parts: Parts, count: int, block: int, offset: float) -> Read:
    """With double quantisation, the scales are 8-bit codes with scales of their own."""
    codes = parts.take(".weight.absmax", [torch.uint8], (count,))
    table = parts.take(".weight.nested_quant_map", FLOATS, (256,))
    scales = parts.take(".weight.nested_absmax", FLOATS, (ceil(count / block),))

    def read() -> Tensor:
        own_scales = scales().float()[torch.arange(count, device="cpu") // block]
        return table().float()[codes().int()] * own_scales + offset

    return read


def _fp8_decoders(config: Config) -> Decoders:
    """8-bit floats, with a scale for each block, for each row or for the whole matrix."""
    if config.get("expert_dtype", "fp8") != "fp8":
        config.refuse("expert_dtype", "logitpack reads only 8-bit floats under this method")
    block = _block_size(config, "weight_block_size")

    def decode(parts: Parts, ending: str) -> dict[str, LazyTensor]:
        # Despite its name, a weight_scale_inv multiplies, as a weight_scale does.
        name = ending[: ending.index("_scale")]
        shape, stored = parts.shape(name, 2, 3), parts.shape(ending)
        rows, columns = shape[-2:]
        blocks = Blocks(shape, *(block or (128, 128)))
        if block is None and ending.endswith("_scale") and rows in stored:
            blocks = Blocks(shape, 1, columns)
        elif block is None and stored in (whole := Blocks(shape, rows, columns)).stored_shapes:
            blocks = whole
        weight = parts.take(name, FLOAT8S)
        scales = parts.take(ending, SCALES, *blocks.stored_shapes)

        def read() -> QuantizedMatrix:
            by_row = blocks.by_row(scale_values(scales()))
            return float8_matrix(weight(), min(blocks.width, columns), by_row)

        return {parts.stem + name: LazyTensor(shape, read, outputs_first=len(shape) == 2)}

    # The last ending is that of fused experts.
    return dict.fromkeys((".weight_scale_inv", ".weight_scale", "_proj_scale_inv"), decode)


def _block_size(config: Config, key: str) -> tuple[int, int] | None:
    if (block := config.get(key)) is None:
        return None
    if not is_list_of(block, 2, lambda size: type(size) is int and size > 0):
        config.refuse(key, "it must list two positive integers")
    return block[0], block[1]


def _mxfp4_decoders(config: Config) -> Decoders:
    """gpt-oss's experts: 4-bit floats, with a power of two for each 32."""
    return {f"{name}_blocks": _decode_mxfp4 for name in _MXFP4_PROJECTIONS}


def _decode_mxfp4(parts: Parts, ending: str) -> dict[str, LazyTensor]:
    """The experts come one by one, so that no more than one is ever unpacked."""
    fused = ending.removesuffix("_blocks")
    names = _MXFP4_PROJECTIONS[fused]
    experts, rows, groups, _ = parts.shape(ending, 4)
    blocks = parts.take(ending, [torch.uint8], (experts, rows, groups, 16))
    scales = parts.take(f"{fused}_scales", [torch.uint8], (experts, rows, groups))

    def read(expert: int, first: int) -> QuantizedMatrix:
        own = expert, slice(first, None, len(names))
        codes, powers = planes(blocks()[own].flatten(1), 4, 1), scale_values(scales()[own])
        return QuantizedMatrix(codes=codes, bits=4, group_size=32, scales=powers, table=FLOAT4)

    return {
        f"{parts.stem}.{expert}.{name}.weight": LazyTensor(
            (len(range(first, rows, len(names))), 32 * groups),
            partial(read, expert, first),
            outputs_first=True,
        )
        for expert in range(experts)
        for first, name in enumerate(names)
    }


@dataclass(frozen=True)
class _Scheme:
    """How compressed-tensors stores one group of modules."""

    targets: list[str]  # These are names of modules or of their classes, or patterns after "re:".
    bits: int
    is_float: bool
    symmetric: bool
    block: tuple[int | None, int | None]  # The rows and columns that share a scale. None means all.


def _compressed_tensors_decoders(config: Config) -> Decoders:
    """Integers or small floats, with scales by tensor, row, group or block."""
    config.choice("format", _COMPRESSED_FORMATS, "dense")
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

    def decode(parts: Parts, ending: str) -> dict[str, LazyTensor]:
        return _decode_compressed(parts, _scheme_for(parts.stem, schemes))

    return {".weight_scale": decode}


def _read_scheme(group: Config) -> _Scheme:
    group.choice("format", _COMPRESSED_FORMATS, "dense")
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
        "block": _block_size(weights, "block_structure") or (128, 128),
    }
    ungrouped = "channel" if weights.get("group_size") == -1 else "tensor"
    block = weights.choice("strategy", blocks, "group" if size else ungrouped)
    targets = group.get("targets")
    try:
        for target in targets:
            if target.startswith("re:"):
                re.compile(target[3:])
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


def _decode_compressed(parts: Parts, scheme: _Scheme) -> dict[str, LazyTensor]:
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
        if divisor:
            scales = scales / divisor().float()
        shifts = None if zeros is None else blocks.by_row(zeros())
        if not scheme.is_float:
            shifts = None if shifts is None else shifts + 2 ** (scheme.bits - 1)
            return integer_matrix(weight(), scheme.bits, size, scales, shifts, groups)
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
