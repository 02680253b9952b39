"""Matrices of small integers with their scales."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

Quantization = Literal["int8", "int4"]
EMBEDDING, HEAD = "embedding.tokens.weight", "head.weight"
_CHUNK = 2**20  # Entries widened at a time, so that no matrix is ever held twice in float32.


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedMatrix:
    """Row r, column c is `levels[codes[r, c]] * scales[r, g] + offsets[r, g]`, in float32.

    The group g is `c // group_size`, and the last group may be short. A row is one output of a
    projection, or one token of an embedding. Any axes before the rows count experts.
    """

    codes: Tensor  # uint8 [..., rows, columns], one to a byte, each below 2 ** bits
    bits: int  # from 1 to 8
    group_size: int
    scales: Tensor  # float32 [..., rows, groups]
    offsets: Tensor | None = None  # like `scales`
    # float16 [..., rows, blocks * terms], if the scales and any offsets of each block of 256
    # columns are small integers times these. They save the kernels bytes, if that still holds.
    block_scales: Tensor | None = None
    zero: int = 0  # Without a table, a code's level is `code - zero`, which fits an int8.
    table: Tensor | None = None  # float32 [2 ** bits]: the levels, if they are not evenly spaced
    # Set if a group's inputs are not neighbours: column c then belongs to input `order[c]`.
    order: Tensor | None = None
    transposed: bool = False  # It stands for the transpose, [..., columns, rows].

    @property
    def levels(self) -> Tensor:
        evenly_spaced = torch.arange(2**self.bits, dtype=torch.float32, device="cpu") - self.zero
        return evenly_spaced if self.table is None else self.table

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.codes.mT if self.transposed else self.codes).shape)

    @property
    def mT(self) -> Self:
        return replace(self, transposed=not self.transposed)

    @property
    def is_int8_by_row(self) -> bool:
        """Whether it is integers times one scale for each row, as `quantization="int8"` gives."""
        extras = (self.offsets, self.table, self.order)
        return self.bits > 4 and self.scales.shape[-1] == 1 and all(x is None for x in extras)

    def integers(self) -> Tensor:
        """`codes - zero`, as int8."""
        return (self.codes - self.zero).view(torch.int8)

    def rows(self, index: Tensor | slice) -> Self:
        return self.map(lambda each: each[..., index, :])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Change each of the tensors that have an entry for each row."""
        changed: dict[str, Any] = {name: change(each) for name, each in self.by_row.items()}
        return replace(self, **changed)

    @property
    def by_row(self) -> dict[str, Tensor]:
        names = "codes", "scales", "offsets", "block_scales"
        return {name: each for name in names if (each := getattr(self, name)) is not None}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        wide = self.codes.new_empty(self.codes.shape, dtype=dtype)
        inputs = slice(None) if self.order is None else self.order
        for rows in row_chunks(self.codes):
            part = self.rows(rows)
            levels = part.integers().float() if self.table is None else self.table[part.codes.int()]
            groups = _grouped(levels, self.group_size).mul_(part.scales[..., None])
            if part.offsets is not None:
                groups += part.offsets[..., None]
            wide[..., rows, inputs] = groups.flatten(-2)[..., : wide.shape[-1]].to(dtype)
        return wide.mT if self.transposed else wide


Values = Tensor | QuantizedMatrix


class Tied(NamedTuple):
    """The embedding, [vocabulary, width], when its transpose is also the head's weight.

    It comes under the embedding's name, and the head does not come. If an update parts the two,
    both come again.
    """

    embedding: Values


NamedWeights = Iterable[tuple[str, Values | Tied]]


def untied(weights: NamedWeights) -> Iterator[tuple[str, Values]]:
    """For a back end that keeps the embedding and the head apart."""
    for name, values in weights:
        if isinstance(values, Tied):
            yield name, values.embedding
            yield HEAD, values.embedding.mT
        else:
            yield name, values


def dense(values: Values, dtype: torch.dtype | None = None) -> Tensor:
    """A plain tensor: of `dtype`, or else of the type that holds it exactly."""
    if isinstance(values, QuantizedMatrix):
        return values.dequantize(dtype or torch.float32)
    return values.to(dtype or values.dtype)


def select_rows(values: Values, index: Tensor | slice) -> Values:
    if isinstance(values, QuantizedMatrix) and not values.transposed:
        return values.rows(index)
    return dense(values)[index]


def select_expert(values: Values, expert: int) -> Values:
    return values[expert] if isinstance(values, Tensor) else values.map(lambda each: each[expert])


def stack_experts(experts: Sequence[Values]) -> Values:
    """They stay quantised if all of them are, in one form."""
    matrices = [each for each in experts if isinstance(each, QuantizedMatrix)]
    forms = {
        (each.group_size, each.transposed, *each.by_row, *each.levels.tolist()) for each in matrices
    }
    if len(matrices) < len(experts) or len(forms) > 1 or any(m.order is not None for m in matrices):
        return _stack([dense(each) for each in experts])
    stacked: dict[str, Any] = {
        name: _stack([each.by_row[name] for each in matrices]) for name in matrices[0].by_row
    }
    return replace(matrices[0], **stacked)


def _stack(parts: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, into pages of its own.

    `malloc` would keep each layer's stack after it was freed, which adds up to a second copy.
    """
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    pages = mmap.mmap(-1, len(parts) * parts[0].numel() * dtype.itemsize, access=mmap.ACCESS_COPY)
    stacked = torch.frombuffer(pages, dtype=dtype).view(len(parts), *parts[0].shape)
    for place, part in zip(stacked, parts, strict=True):
        place.copy_(part)
    return stacked


def row_chunks(matrix: Tensor) -> Iterator[slice]:
    rows = matrix.shape[-2]
    step = max(_CHUNK * rows // max(matrix.numel(), 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _grouped(matrix: Tensor, size: int) -> Tensor:
    """[..., groups, size]. A short last group is filled out with copies of its last entry."""
    if lacking := -matrix.shape[-1] % size:
        matrix = functional.pad(matrix, (0, lacking), mode="replicate")
    return torch.unflatten(matrix, -1, (-1, size))
