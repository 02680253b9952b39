"""Copies of a device's tensors, for a check that will overwrite them."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.devices import Device
from logitpack.errors import Error
from logitpack_compiler.graph import Port

_SPILL_BYTES = 2**24


class Snapshot:
    """It leaves out rows of zeros, such as those of a KV cache that nothing has used yet.

    Large copies go to temporary files, as a whole KV cache may not fit in the host.
    """

    def __init__(self, device: Device, ports: Iterable[Port], ranks: int) -> None:
        self._device, self._ports = device, {port.name: port for port in ports}
        self._copies = {
            name: [_used_rows(device.read(name, rank)) for rank in range(ranks)]
            for name in self._ports
        }

    def read(self, name: str, rank: int) -> Tensor:
        """A tensor that is not among the copies is read from the device."""
        if name not in self._copies:
            return self._device.read(name, rank)
        port, (places, rows) = self._ports[name], self._copies[name][rank]
        return torch.zeros(port.shape, dtype=port.dtype).index_copy_(0, places, rows)

    def restore(self) -> None:
        try:
            for name, shards in self._copies.items():
                if any(len(places) for places, _ in shards):
                    self._device.write(name, [self.read(name, n) for n in range(len(shards))])
                else:
                    self._device.zero(self._ports[name])
        except Error as error:
            if self._device.failure:
                raise
            # After an `Error` the call would go on in another bucket, and read the probe's keys.
            raise RuntimeError(f"a check could not put its tensors back: {error}") from error


def _used_rows(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The places of the rows that are not all zeros, and those rows."""
    places = tensor.reshape(len(tensor), -1).any(1).nonzero()[:, 0]
    rows = tensor[places]
    if rows.nbytes < _SPILL_BYTES:
        return places, rows
    try:
        with tempfile.TemporaryFile(prefix="logitpack-") as file:
            file.write(rows.view(torch.uint8).numpy().data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "c")
    except OSError as error:
        raise Error(
            f"checking a binary needs temporary files of up to twice the size of the KV cache "
            f"({error.strerror}); set TMPDIR to a folder with more room"
        ) from error
    return places, torch.from_numpy(mapped).view(rows.dtype).view(rows.shape)
