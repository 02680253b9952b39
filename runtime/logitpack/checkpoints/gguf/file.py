"""A GGUF file's metadata and its table of tensors.

The `gguf` package's reader makes several NumPy arrays of every token, which takes many seconds for
a large vocabulary, and it keeps every page that it has read mapped. So the header is parsed here.
"""

import math
import os
import re
import struct
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NoReturn

import numpy as np
from torch import Tensor

from logitpack.checkpoints.files import WeightFile
from logitpack.checkpoints.gguf.blocks import BlockType, block_type
from logitpack.checkpoints.location import Location
from logitpack.errors import InputError
from logitpack.families.config import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_SIZE,
    MAX_VOCAB,
    MAX_WIDTH,
)
from logitpack.layers.quantization import Values, dense

# GGUF numbers the types of its values. The numeric ones are given here with their `struct` codes.
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
Settings = dict[str, Any]
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_LIMITS = {
    "attention.head_count": MAX_HEADS,
    "attention.head_count_kv": MAX_HEADS,
    "attention.key_length": MAX_HEAD_SIZE,
    "attention.key_length_swa": MAX_HEAD_SIZE,
    "attention.shared_kv_layers": MAX_LAYERS,
    "attention.sliding_window": MAX_SIZE,
    "block_count": MAX_LAYERS,
    "context_length": MAX_POSITIONS,
    "expert_count": MAX_EXPERTS,
    "rope.scaling.original_context_length": MAX_POSITIONS,
    "ssm.group_count": MAX_HEADS,
    "ssm.time_step_rank": MAX_HEADS,
    "vocab_size": MAX_VOCAB,
}


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies."""

    file: WeightFile
    start: int
    shape: tuple[int, ...]  # This is in torch's order, with the axis that varies fastest last.
    kind: BlockType
    scale: float = 1.0  # Another tensor of the file may give a factor for all of this one.

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.kind.entries * self.kind.size

    def read(self) -> Values:
        return self.decode(self.raw())

    def decode(self, raw: Tensor) -> Values:
        values = self.kind.decode(raw, self.shape)
        if self.scale == 1:
            return values
        if isinstance(values, Tensor):
            return values.float() * self.scale
        offsets = None if values.offsets is None else values.offsets * self.scale
        return replace(values, scales=values.scales * self.scale, offsets=offsets)

    def raw(self) -> Tensor:
        return self.file.mapped(self.start, self.size)

    def cut(self, rows: int) -> tuple["Entry", "Entry"]:
        """Its first `rows` rows, and the rest."""
        first = replace(self, shape=(rows, *self.shape[1:]))
        rest = (self.shape[0] - rows, *self.shape[1:])
        return first, replace(self, start=self.start + first.size, shape=rest)

    def pieces(self, shape: tuple[int, ...]) -> list["Entry"]:
        """The consecutive tensors of `shape` that it consists of, such as one for each expert."""
        first = replace(self, shape=shape)
        starts = range(self.start, self.start + self.size, first.size)
        return [replace(first, start=start) for start in starts]


@dataclass(frozen=True)
class Contents:
    files: tuple[WeightFile, ...]
    metadata: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def section(self, name: str) -> dict[str, Any]:
        """The metadata whose keys start with `name` and a dot, without that part."""
        prefix, items = f"{name}.", self.metadata.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}


def read_contents(location: Location, filename: str) -> Contents:
    """The contents of the whole model, even if `filename` is one part of a split file."""
    names = [filename]
    if (part := _PART.fullmatch(filename)) and int(part["count"]):
        count = int(part["count"])
        names = [f"{part['stem']}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    parts = []
    for index, name in enumerate(names):
        if (path := location.find(name)) is None:
            raise location.missing(f"{location.name} has no {name}; check the name, or download it")
        parts.append(own := _read_file(WeightFile(path)))
        number, count = own.metadata.get("split.no", 0), own.metadata.get("split.count") or 1
        if (number, count) != (index, len(names)):
            raise InputError(
                f"{path} has split.no {number} and split.count {count}, unlike its name; keep all "
                "the parts in one folder, with names such as model-00001-of-00002.gguf"
            )
    entries = {name: entry for own in parts for name, entry in own.entries.items()}
    found = sum(len(own.entries) for own in parts)
    counts = [len(entries), *(own.metadata.get("split.tensors.count", found) for own in parts)]
    if any(count != found for count in counts):
        raise InputError(f"the parts of {filename} are not of one model; download them all again")
    return Contents(tuple(own.files[0] for own in parts), parts[0].metadata, entries)


def _read_file(file: WeightFile) -> Contents:
    try:
        with file.path.open("rb") as stream:
            return _Header(file, stream).read()
    except InputError:
        raise
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(
            f"{file.path} is damaged or unreadable ({error}); copy or download it again"
        ) from error


class _Header:
    def __init__(self, file: WeightFile, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self._left = self._length = os.fstat(stream.fileno()).st_size

    def read(self) -> Contents:
        path = self._file.path
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        version, tensors, settings = self._numbers("IQQ")
        if version not in (2, 3):
            is_swapped = version and version % 2**16 == 0
            found = "is big-endian" if is_swapped else f"has version {version}"
            raise InputError(
                f"{path} {found}, and logitpack reads little-endian GGUF of version 2 or 3; "
                "convert the model again"
            )
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in self._times(settings)}
        table: dict[str, tuple[Any, ...]] = {}  # Each tensor has a shape, a type and an offset.
        for _ in self._times(tensors):
            name, (rank,) = self._string(), self._numbers("I")
            if not 0 < rank <= 4:
                raise ValueError(f"it gives {name!r:.60} {rank} axes")
            table[name] = self._numbers("Q", rank)[::-1], *self._numbers("IQ")
        alignment = metadata.get("general.alignment", 32)
        if len(table) < tensors or type(alignment) is not int or alignment < 1:
            raise ValueError("it repeats a tensor or has a wrong alignment")
        first = end = math.ceil(self._stream.tell() / alignment) * alignment
        entries = {}
        for name, (shape, number, offset) in sorted(table.items(), key=lambda item: item[1][2]):
            kind = block_type(number, f"{name} of {path}")
            entries[name] = entry = Entry(self._file, first + offset, shape, kind)
            if not entry.size or shape[-1] % kind.entries or entry.start < end:
                raise ValueError(f"the shape, type and place of {name} disagree")
            end = entry.start + entry.size
        if entries and end > self._length:
            raise ValueError(f"it is truncated, at {self._length:,} of {end:,} bytes")
        return Contents((self._file,), metadata, entries)

    def _bytes(self, count: int) -> bytes:
        self._times(count)  # This refuses a count that the file cannot hold.
        self._left -= count
        return self._stream.read(count)

    def _times(self, count: int) -> range:
        """Everything takes at least a byte, so a damaged count is refused before it is used."""
        if count > self._left:
            raise ValueError("it is truncated within its header")
        return range(count)

    def _numbers(self, layout: str, count: int = 1) -> tuple[Any, ...]:
        raw = self._bytes(count * struct.calcsize(f"<{layout}"))
        return struct.unpack(f"<{count}{layout}", raw)

    def _string(self) -> str:
        return self._bytes(*self._numbers("Q")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind, count = self._numbers("IQ")
            if kind in _NUMBERS:
                return list(self._numbers(_NUMBERS[kind], count))
            return [self._value(kind) for _ in self._times(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        (number,) = self._numbers(_NUMBERS[kind])
        # The shortest decimal of a float32 is what config.json had, such as 1e-05.
        return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number


class Metadata:
    """The settings under the architecture's name, with their types checked."""

    def __init__(self, contents: Contents) -> None:
        self.path, self.entries = contents.files[0].path, contents.entries
        self.architecture = contents.architecture
        self._own = contents.section(self.architecture)

    def get(self, key: str, default: Any = None) -> Any:
        return self._own.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Of a list with one for each layer, the first. The tensors' shapes check the others."""
        size = self.get(key, default)
        size = size[0] if isinstance(size, list) and size else size
        if type(size) is not int or size < 1:
            self.refuse(key, "logitpack needs a positive integer; convert the model again")
        if size > (most := _LIMITS.get(key, MAX_WIDTH)):
            self.refuse(key, f"logitpack's limit for it is {most:,}; copy or convert it again")
        return size

    def optional_size(self, key: str) -> int | None:
        """As in llama.cpp, 0 counts as absent."""
        return self.size(key) if self.get(key) else None

    def number(self, key: str, default: float) -> float:
        number: float = self.get(key, default)
        if type(number) not in (int, float) or not 0 < number < math.inf:
            self.refuse(key, "logitpack needs a positive number; convert the model again")
        return number

    def optional_number(self, key: str, default: float = 0.0) -> float | None:
        """None if it is 0, which turns a setting off."""
        return self.number(key, default) if self.get(key, default) else None

    def by_layer(self, key: str, depth: int, default: list[Any]) -> list[Any]:
        if not isinstance(values := self.get(key, default), list) or len(values) < depth:
            raise InputError(f"{self.path} needs a {key} for each layer; convert the model again")
        return values[:depth]

    def rotary_factors(self) -> dict[str, Any]:
        """Divisors for the rotation's frequencies, which are stored as tensors."""
        names = self.entries.keys() & ROTARY_TENSORS
        return {name: dense(self.entries[name].read()).flatten().tolist() for name in names}

    def require(self, key: str, value: Any) -> None:
        """Refuse a key that llama.cpp applies, unless it is absent or has the `value` we use."""
        if self.get(key, value) != value:
            self.refuse(key, f"logitpack computes only {value!r}; try the original checkpoint")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(
            f"{self.path} gives {self.architecture}.{key} as {self.get(key)!r:.60}, but {reason}"
        )
