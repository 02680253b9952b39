"""GGUF's types. A row is a series of blocks, each with small integers and their scales.

A block of a K type has 256 entries, in groups whose scales are small integers times the block's.
The common types stay integers. The `gguf` package widens the others to float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitpack.checkpoints.quantized.parts import FLOAT4, planes
from logitpack.errors import InputError, import_extra
from logitpack.layers.quantization import QuantizedMatrix, Values

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


@dataclass(frozen=True)
class BlockType:
    name: str
    entries: int  # How many numbers one block holds.
    size: int  # How many bytes it takes.

    def decode(self, raw: Tensor, shape: tuple[int, ...]) -> Values:
        if self.name in _PLAIN:
            return raw.view(_PLAIN[self.name]).view(shape)
        blocks = raw.view(-1, self.size)
        if self.name not in _DECODERS or len(shape) == 1:
            gguf = _package()
            wide = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[self.name])
            return torch.from_numpy(wide).view(shape)
        bits, codes, scales, offsets, own, zero, table = _DECODERS[self.name](blocks)
        return QuantizedMatrix(
            codes=codes.reshape(shape),
            bits=bits,
            group_size=self.entries // scales.shape[1],
            scales=scales.reshape(*shape[:-1], -1),
            offsets=None if offsets is None else offsets.reshape(*shape[:-1], -1),
            block_scales=None if own is None else _halves(own).reshape(*shape[:-1], -1),
            zero=zero,
            table=table,
        )


def block_type(number: int, tensor: str) -> BlockType:
    gguf = _package()
    kind = {each.value: each for each in gguf.GGMLQuantizationType}.get(number)
    if kind is None or not _is_readable(kind):
        raise InputError(
            f"{tensor} has the type {kind.name if kind else number}, which logitpack and the "
            "installed gguf package cannot read; upgrade that, or use a type such as Q4_K_M"
        )
    return BlockType(kind.name, *gguf.GGML_QUANT_SIZES[kind])


@cache
def _is_readable(kind: Any) -> bool:
    gguf = _package()
    block = torch.zeros(1, gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8, device="cpu")
    try:
        gguf.dequantize(block.numpy(), kind)
    except NotImplementedError:
        return kind.name in _PLAIN
    return True


def _package() -> Any:
    return import_extra("gguf", "gguf", "reading a GGUF file")


class _Decoded(NamedTuple):
    """The fields of a `QuantizedMatrix`, with one row for each block."""

    bits: int
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    block_scales: Tensor | None = None  # as bytes
    zero: int = 0
    table: Tensor | None = None


def _halves(raw: Tensor) -> Tensor:
    return raw.contiguous().view(torch.float16)


def _half(raw: Tensor) -> Tensor:
    return _halves(raw).float()


def _q4_0(blocks: Tensor) -> _Decoded:
    scale, low = blocks.split([2, 16], 1)
    return _Decoded(4, planes(low, 4, 16), _half(scale), zero=8)


def _q4_1(blocks: Tensor) -> _Decoded:
    scale, offset, low = blocks.split([2, 2, 16], 1)
    return _Decoded(4, planes(low, 4, 16), _half(scale), _half(offset))


def _q5_0(blocks: Tensor) -> _Decoded:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return _Decoded(5, planes(low, 4, 16) | planes(high, 1, 1) << 4, _half(scale), zero=16)


def _q5_1(blocks: Tensor) -> _Decoded:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    return _Decoded(5, planes(low, 4, 16) | planes(high, 1, 1) << 4, _half(scale), _half(offset))


def _q8_0(blocks: Tensor) -> _Decoded:
    scale, signed = blocks.split([2, 32], 1)
    return _Decoded(8, signed ^ 128, _half(scale), zero=128)


def _q2_k(blocks: Tensor) -> _Decoded:
    groups, low, scale, offset = blocks.split([16, 64, 2, 2], 1)
    scales, offsets = _half(scale) * (groups & 15), -_half(offset) * (groups >> 4)
    return _Decoded(2, planes(low, 2, 32), scales, offsets, blocks[:, -4:])


def _q3_k(blocks: Tensor) -> _Decoded:
    high, low, groups_low, groups_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    groups = planes(groups_low, 4, 8) | planes(groups_high, 2, 4) << 4
    codes = planes(low, 2, 32) | planes(high, 1, 32) << 2
    return _Decoded(3, codes, _half(scale) * (groups.float() - 32), block_scales=scale, zero=4)


def _scales_and_offsets(head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Six bits for each of eight groups. The last four groups' top bits lie above the first's."""
    scale, offset, scales, offsets, rest = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6) << 4], 1)
    offsets = torch.cat([offsets & 63, (rest >> 4) | (offsets >> 6) << 4], 1)
    return _half(scale) * scales, -_half(offset) * offsets, head[:, :4]


def _q4_k(blocks: Tensor) -> _Decoded:
    head, low = blocks.split([16, 128], 1)
    return _Decoded(4, planes(low, 4, 32), *_scales_and_offsets(head))


def _q5_k(blocks: Tensor) -> _Decoded:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _Decoded(5, planes(low, 4, 32) | planes(high, 1, 32) << 4, *_scales_and_offsets(head))


def _q6_k(blocks: Tensor) -> _Decoded:
    low, high, groups, scale = blocks.split([128, 64, 16, 2], 1)
    codes = planes(low, 4, 64) | planes(high, 2, 32) << 4
    return _Decoded(6, codes, _half(scale) * groups.view(torch.int8), block_scales=scale, zero=32)


def _iq4_levels() -> Tensor:
    return torch.tensor(_package().quants.IQ4_NL.kvalues, dtype=torch.float32, device="cpu")


def _iq4_nl(blocks: Tensor) -> _Decoded:
    return _q4_0(blocks)._replace(zero=0, table=_iq4_levels())


def _iq4_xs(blocks: Tensor) -> _Decoded:
    scale, groups_high, groups_low, low = blocks.split([2, 2, 4, 128], 1)
    groups = planes(groups_low, 4, 1) | planes(groups_high, 2, 1) << 4
    scales = _half(scale) * (groups.float() - 32)
    return _Decoded(4, planes(low, 4, 16), scales, block_scales=scale, table=_iq4_levels())


def _mxfp4(blocks: Tensor) -> _Decoded:
    power, low = blocks.split([1, 16], 1)
    return _Decoded(4, planes(low, 4, 16), power.view(torch.float8_e8m0fnu).float(), table=FLOAT4)


_DECODERS: dict[str, Callable[[Tensor], _Decoded]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
