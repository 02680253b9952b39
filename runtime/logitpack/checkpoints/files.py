"""The tensors in weight files, each read only when it is asked for."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from logitpack.checkpoints.location import Location
from logitpack.errors import Error, InputError


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # may share memory with the file, so never write to it

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tuple(tensor.shape), lambda: tensor)


def find_weight_files(location: Location, *names: str) -> list[Path]:
    """The first of `names` that exists, whole or in shards."""
    for name in names:
        if path := location.find(name):
            return [path]
        if shards := location.read_json(f"{name}.index.json").get("weight_map"):
            return [_shard(location, shard) for shard in sorted(set(shards.values()))]
    raise InputError(f"{location.name} has no {' or '.join(names)}; save it with save_pretrained")


def open_weight_files(paths: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        opened = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        for name in opened.keys() & tensors.keys():
            raise InputError(f"{name} is in more than one shard; save the checkpoint again")
        tensors |= opened
    return tensors


def stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _shard(location: Location, name: str) -> Path:
    path = location.find(name) if Path(name).name == name else None
    if path is None:
        raise InputError(f"{location.name} lacks the shard {name}; copy or download it again")
    return path


def _open_safetensors(path: Path) -> dict[str, Stored]:
    opened_as = stamp(path)

    def read(name: str) -> Tensor:
        _check_unchanged(path, opened_as)
        # Mapped anew for each tensor, so that its pages are let go with it.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {
                n: Stored(tuple(file.get_slice(n).get_shape()), partial(read, n)) for n in names
            }
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); copy or download it again") from None


def _open_pickle(path: Path) -> dict[str, Stored]:
    opened_as = stamp(path)
    try:
        contents = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds more than tensors, and pickled code is never run; "
            "save the weights as safetensors"
        ) from None
    except (EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r:.80}); copy or download it again") from None
    if not isinstance(contents, dict) or not all(map(torch.is_tensor, contents.values())):
        raise InputError(f"{path} is not a state dict; save the model with save_pretrained")

    def read(name: str) -> Tensor:
        _check_unchanged(path, opened_as)
        tensor: Tensor = contents[name].detach()
        return tensor

    return {name: Stored(tuple(each.shape), partial(read, name)) for name, each in contents.items()}


def _check_unchanged(path: Path, opened_as: tuple[int, int]) -> None:
    if not path.exists() or stamp(path) != opened_as:
        raise Error(f"{path} has changed since the model was loaded; load the model again")
