"""The tensors in weight files, each read only when it is asked for.

The same weights may be stored under the names of training's wrappers, or with their experts fused.
`unwrapped` and `StoredExperts` reduce those to one form.
"""

import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from logitpack.checkpoints.location import Location
from logitpack.errors import Error, InputError
from logitpack.families import Source
from logitpack.layers.quantization import Values, select_expert, select_rows

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
# What DataParallel and DDP, torch.compile, FSDP and activation checkpointing call their child.
WRAPPED_NAMES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPER = re.compile(rf"(?<![^.])(?:{'|'.join(WRAPPED_NAMES)})\.")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known, and whose values are read on demand."""

    shape: tuple[int, ...]
    read: Callable[[], Values]  # The values may share memory with the file, so never write to them.
    outputs_first: bool = False  # A matrix is [out, in], even if its family's are [in, out].

    @classmethod
    def of(cls, tensor: Values) -> "LazyTensor":
        return cls(tuple(tensor.shape), lambda: tensor)

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda: self.read().mT)


class WeightFile:
    """A file of tensors. Later adapters read it again, so any change to it is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()

    def tensors(self) -> dict[str, LazyTensor]:
        try:
            return self._safetensors() if self.path.suffix == ".safetensors" else self._pickled()
        except InputError:
            raise
        except pickle.UnpicklingError:
            raise InputError(
                f"{self.path} is damaged or holds more than tensors, and pickled code is never "
                "run; save the weights as safetensors"
            ) from None
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{self.path} is damaged or unreadable ({error!r:.100}); copy or download it again"
            ) from error

    def digest(self) -> str:
        self._check_unchanged()
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def mapped(self, start: int, size: int) -> Tensor:
        """Some of its bytes. They are mapped by themselves, so freeing them frees their pages."""
        self._check_unchanged()
        return torch.from_numpy(np.memmap(self.path, np.uint8, "c", start, size))

    def _safetensors(self) -> dict[str, LazyTensor]:
        """The library checks the file, but the tensors are mapped here.

        The library would parse the whole header again for each tensor, and a quantised mixture of
        experts has tens of thousands.
        """
        with safe_open(self.path, "pt") as file, self.path.open("rb") as stream:
            names = file.keys()
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data_start = stream.tell()

        def read(name: str) -> Tensor:
            entry = header[name]
            start, end = (data_start + offset for offset in entry["data_offsets"])
            dtype = _DTYPES.get(entry["dtype"])
            if dtype and end > start and start % dtype.itemsize == 0:
                return self.mapped(start, end - start).view(dtype).view(entry["shape"])
            self._check_unchanged()
            with safe_open(self.path, "pt") as file:
                tensor: Tensor = file.get_tensor(name)
            return tensor

        return {
            name: LazyTensor(tuple(header[name]["shape"]), partial(read, name)) for name in names
        }

    def _pickled(self) -> dict[str, LazyTensor]:
        contents = torch.load(
            self.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path)
        )
        if not isinstance(contents, dict) or not all(
            isinstance(name, str) and torch.is_tensor(each) for name, each in contents.items()
        ):
            raise InputError(f"{self.path} is not a state dict; save it with save_pretrained")

        def read(name: str) -> Tensor:
            self._check_unchanged()
            tensor: Tensor = contents[name].detach()
            return tensor

        return {
            name: LazyTensor(tuple(contents[name].shape), partial(read, name)) for name in contents
        }

    def _current_stamp(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_size, status.st_mtime_ns) if status else None

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise Error(f"{self.path} has changed since the model was loaded; load the model again")


def find_weight_files(
    location: Location, *names: str, skips: Callable[[str], bool] = lambda tensor: False
) -> list[WeightFile]:
    """The first of `names` that exists, whole or in the shards that have a tensor not skipped."""
    for name in names:
        if path := location.find(name):
            return [WeightFile(path)]
        if index := location.read_json(f"{name}.index.json"):
            shards = index.get("weight_map")
            if not isinstance(shards, dict):
                raise InputError(f"{name}.index.json has no weight_map; save the checkpoint again")
            needed = {str(shard) for tensor, shard in shards.items() if not skips(tensor)}
            return [_shard(location, shard) for shard in sorted(needed)]
    wanted = " or ".join(names)
    raise location.missing(f"{location.name} has no {wanted}; save it with save_pretrained")


def all_tensors(files: list[WeightFile]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for own in (file.tensors() for file in files):
        if repeated := own.keys() & tensors.keys():
            raise InputError(f"{min(repeated)} is in two shards; save the checkpoint again")
        tensors |= own
    return tensors


def _shard(location: Location, name: str) -> WeightFile:
    path = location.find(name) if Path(name).name == name else None
    if path is None:
        raise location.missing(f"{location.name} lacks the shard {name}; copy or download it again")
    return WeightFile(path)


def unwrapped(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors under names without the wrappers' parts, and without PEFT's prefix."""
    given_names: dict[str, str] = {}
    for given in tensors:
        name = _WRAPPER.sub("", given).removeprefix("base_model.model.")
        first = given_names.setdefault(name, given)
        if tensors[first] is not tensors[given]:
            raise InputError(f"{first} and {given} name the same weight; give it only once")
    return {name: tensors[given] for name, given in given_names.items()}


@dataclass
class _FusedLayout:
    shape: tuple[int, ...]  # The first axis is the experts.
    outputs_last: bool
    # For each projection in it: the name of each expert's tensor, and which outputs it has.
    parts: list[tuple[list[str], slice]] = field(default_factory=list)


class StoredExperts:
    """Checkpoints store experts one by one, or fused. This reads fused ones as if one by one."""

    def __init__(self) -> None:
        # The names of each expert's tensor, by a name with {} in place of the expert's number.
        self.stacks: dict[str, list[str]] = {}
        self._fused: dict[str, _FusedLayout] = {}

    def add(self, stack: str, source: Source, shape: Sequence[int]) -> list[str]:
        """`shape` is that of our weight: [experts, in, out], or [experts, out] for a bias."""
        assert source.fused
        names = self.stacks[stack] = [stack.format(expert) for expert in range(shape[0])]
        sizes = [*shape[1:-1], shape[-1] * source.fused.projections]
        whole = (shape[0], *(sizes if source.inputs_first else sizes[::-1]))
        name = stack.partition("{}")[0] + source.fused.name
        if stack.endswith(".bias"):
            name += "_bias"
        layout = self._fused.setdefault(name, _FusedLayout(whole, source.inputs_first))
        layout.parts.append((names, source.fused.outputs))
        return names

    def unfused(
        self, tensors: Mapping[str, LazyTensor], rename: Callable[[str], str]
    ) -> dict[str, LazyTensor]:
        """`tensors`, with each fused one replaced by its parts. Nothing is read."""
        others: dict[str, LazyTensor] = {}
        parts: dict[str, LazyTensor] = {}
        for given, stored in tensors.items():
            if (layout := self._fused.get(rename(given))) is None:
                others[given] = stored
            elif stored.shape == layout.shape:
                parts |= _split(stored, layout)
            else:
                raise InputError(
                    f"{given} has shape {list(stored.shape)}, but the config gives "
                    f"{list(layout.shape)}; use weights and a config of the same model"
                )
        if twice := [given for given in others if rename(given) in parts]:
            raise InputError(f"{twice[0]} is also in a fused tensor; give each expert only once")
        return others | parts


def _split(fused: LazyTensor, layout: _FusedLayout) -> dict[str, LazyTensor]:
    # Experts are read in order, and a fused tensor may have to be decoded whole. It is therefore
    # kept from the first expert's turn to the last one's.
    kept: Values | None = None

    def read(expert: int, outputs: slice) -> Values:
        nonlocal kept
        whole = kept
        if whole is None or expert == 0:
            whole = fused.read()
        kept = whole if expert + 1 < whole.shape[0] else None
        own = select_expert(whole, expert)
        if layout.outputs_last and len(own.shape) == 2:
            return select_rows(own.mT, outputs).mT
        return select_rows(own, outputs)

    shape = list(layout.shape[1:])
    shape[-1 if layout.outputs_last else 0] //= len(layout.parts)
    return {
        name: LazyTensor(tuple(shape), partial(read, expert, outputs))
        for names, outputs in layout.parts
        for expert, name in enumerate(names)
    }
