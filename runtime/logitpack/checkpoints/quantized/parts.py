"""What the quantised formats share: checked tensors, unpacking, and building the matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from logitpack.checkpoints.files import LazyTensor
from logitpack.errors import InputError
from logitpack.layers.quantization import QuantizedMatrix, dense

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
SCALES = (*FLOATS, *FLOAT8S, torch.float8_e8m0fnu, torch.uint8)
# The values of a 4-bit float with two bits of exponent, as in MXFP4 and NVFP4.
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], device="cpu")
Read = Callable[[], Tensor]


def inconsistent(cause: str) -> InputError:
    return InputError(
        f"the quantised checkpoint is inconsistent: {cause}; "
        "use the weights with the config.json that was saved beside them"
    )


@dataclass(frozen=True)
class Parts:
    """The tensors whose names start with `stem`. Taking one removes it from `tensors`."""

    stem: str
    tensors: dict[str, LazyTensor]

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.tensors

    def shape(self, ending: str, *ranks: int) -> tuple[int, ...]:
        if not self.has(ending):
            raise inconsistent(f"it lacks {self.stem}{ending}")
        shape = self.tensors[self.stem + ending].shape
        if 0 in shape or (ranks and len(shape) not in ranks):
            raise inconsistent(f"{self.stem}{ending} has shape {list(shape)}")
        return shape

    def take(self, ending: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Read:
        """It must have one of `dtypes` and, if any are given, one of `shapes`."""
        name, shape = self.stem + ending, self.shape(ending)
        if shapes and shape not in map(tuple, shapes):
            raise inconsistent(f"{name} has shape {list(shape)}, not {list(shapes[0])}")
        stored = self.tensors.pop(name)

        def read() -> Tensor:
            tensor = dense(stored.read())
            if tensor.dtype not in dtypes:
                raise inconsistent(f"{name} is {tensor.dtype}, not {dtypes[0]}")
            return tensor

        return read

    def weight(
        self, shape: Sequence[int], read: Callable[[], QuantizedMatrix]
    ) -> dict[str, LazyTensor]:
        """The decoded weight of the module that `stem` names."""
        return {f"{self.stem}.weight": LazyTensor(tuple(shape), read, outputs_first=True)}


# Each key is the ending of a tensor's name that marks a quantised matrix. Its decoder is given that
# ending, takes all the matrix's tensors, and returns the weights that they stand for.
Decoders = Mapping[str, Callable[[Parts, str], dict[str, LazyTensor]]]


def words(count: int, bits: int) -> int:
    """How many int32s hold `count` numbers."""
    return ceil(count * bits / 32)


def integer_matrix(
    codes: Tensor,
    bits: int,
    size: int,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Read | None = None,
) -> QuantizedMatrix:
    """`scales * (codes - zeros)`. `zeros` default to the middle code.

    `groups` gives each input's group, if that is not simply its place divided by `size`.
    """
    middle = 2 ** (bits - 1)
    scales, order = scales.float(), None
    in_turn = torch.arange(codes.shape[-1], device="cpu") // size
    given = groups().long() if groups else in_turn
    if not torch.equal(given, in_turn):
        ascending, order = given.sort(stable=True)
        if not torch.equal(ascending, in_turn):
            raise inconsistent(f"a g_idx does not deal the inputs into groups of {size}")
        codes = codes.index_select(-1, order)
    offsets = None
    if zeros is not None and (zeros != middle).any():
        offsets = (middle - zeros.float()) * scales
    return QuantizedMatrix(
        codes=codes,
        bits=bits,
        group_size=size,
        scales=scales,
        offsets=offsets,
        zero=middle,
        order=order,
    )


def float8_matrix(weight: Tensor, size: int, scales: Tensor) -> QuantizedMatrix:
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(weight.dtype).float()
    codes = weight.view(torch.uint8)
    return QuantizedMatrix(codes=codes, bits=8, group_size=size, scales=scales, table=table)


def scale_values(scales: Tensor) -> Tensor:
    """The scales in float32. A scale that is stored as a plain byte is a power of two."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@dataclass(frozen=True)
class Blocks:
    """A matrix of `shape` that has one scale for each block of `height` rows and `width` columns.

    The blocks at the edges may be smaller.
    """

    shape: tuple[int, ...]
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, ...]:
        *experts, rows, columns = self.shape
        return (*experts, ceil(rows / self.height), ceil(columns / self.width))

    @property
    def stored_shapes(self) -> list[tuple[int, ...]]:
        """Writers may leave off the last axes where those have one entry."""
        shapes = [self.grid]
        while shapes[-1][-1:] == (1,):
            shapes.append(shapes[-1][:-1])
        return shapes

    def by_row(self, values: Tensor) -> Tensor:
        """[..., rows, groups], from one value for each block."""
        rows = torch.arange(self.shape[-2], device="cpu")
        return values.reshape(self.grid).index_select(-2, rows // self.height)


def planes(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes of the last axis give their lowest `bits` in turn, then the next `bits`."""
    runs = raw.unflatten(-1, (-1, run))
    fields = [(runs >> shift).bitwise_and_(2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers along the last axis, which fill its words from the lowest bit."""
    raw = packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    if 8 % bits == 0:
        return planes(raw, bits, 1)[..., :count]
    # A number may straddle two bytes.
    pairs = raw.short() | (functional.pad(raw[..., 1:], (0, 1)).short() << 8)
    starts = torch.arange(count, device="cpu") * bits
    return (pairs[..., starts // 8] >> (starts % 8).short()).bitwise_and_(2**bits - 1).byte()
