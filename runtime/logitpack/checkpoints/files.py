"""The tensors in weight files, each read only when it is asked for."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from logitpack.checkpoints.location import Location
from logitpack.errors import Error, InputError
from logitpack.layers.quantization import Values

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


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Values]  # may share memory with the file, so never write to it
    outputs_first: bool = False  # A matrix is [out, in], even if its family's are [in, out].

    @classmethod
    def of(cls, tensor: Values) -> "Stored":
        return cls(tuple(tensor.shape), lambda: tensor)

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], lambda: self.read().mT)


class WeightFile:
    """A file of tensors. Later adapters read it again, so any change to it is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()

    def tensors(self) -> dict[str, Stored]:
        try:
            return self._safetensors() if self.path.suffix == ".safetensors" else self._pickled()
        except InputError:
            raise
        except pickle.UnpicklingError:
            raise InputError(
                f"{self.path} is damaged or holds more than tensors, and pickled code is never "
                "run; save the weights as safetensors"
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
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

    def _safetensors(self) -> dict[str, Stored]:
        """The library checks the file. Reading through it would parse the whole header again for
        each tensor, and a quantised mixture of experts has tens of thousands."""

        def read(name: str) -> Tensor:
            entry = header[name]
            (start, end), dtype = entry["data_offsets"], _DTYPES.get(entry["dtype"])
            if dtype and end > start and (8 + length + start) % dtype.itemsize == 0:
                return self.mapped(8 + length + start, end - start).view(dtype).view(entry["shape"])
            self._check_unchanged()
            with safe_open(self.path, "pt") as file:
                tensor: Tensor = file.get_tensor(name)
            return tensor

        with safe_open(self.path, "pt") as file, self.path.open("rb") as stream:
            names, length = file.keys(), int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        return {name: Stored(tuple(header[name]["shape"]), partial(read, name)) for name in names}

    def _pickled(self) -> dict[str, Stored]:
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

        return {name: Stored(tuple(contents[name].shape), partial(read, name)) for name in contents}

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


def all_tensors(files: list[WeightFile]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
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
