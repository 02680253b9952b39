"""Copies of a device's tensors, for a check that will overwrite them."""

import tempfile
import weakref
from collections.abc import Iterable
from io import BufferedRandom

import torch
from torch import Tensor

from logitpack.backends.devices import Device
from logitpack.errors import Error
from logitpack_compiler.graph import Port

_SPILL_BYTES = 2**24


class Snapshot:
    """It leaves out rows of zeros, such as those of a KV cache that nothing has used yet.

    Large copies go to a temporary file, as a whole KV cache may not fit in the host.
    """

    def __init__(self, device: Device, ports: Iterable[Port], ranks: int) -> None:
        self._device, self._ports = device, {port.name: port for port in ports}
        self._file: BufferedRandom | None = None
        self._copies = {
            name: [self._keep(device.read(name, rank)) for rank in range(ranks)]
            for name in self._ports
        }

    def read(self, name: str, rank: int) -> Tensor:
        """A tensor that is not among the copies is read from the device."""
        if name not in self._copies:
            return self._device.read(name, rank)
        port, (places, rows) = self._ports[name], self._copies[name][rank]
        if isinstance(rows, int):
            assert self._file
            self._file.seek(rows)
            rows = torch.empty(len(places), *port.shape[1:], dtype=port.dtype)
            self._file.readinto(_bytes_of(rows))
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

    def _keep(self, tensor: Tensor) -> tuple[Tensor, Tensor | int]:
        """The places of the rows that are not all zeros, and those rows or their offset."""
        places = tensor.reshape(len(tensor), -1).any(1).nonzero()[:, 0]
        rows = tensor[places]
        if rows.nbytes < _SPILL_BYTES:
            return places, rows
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="logitpack-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.tell()
            self._file.write(_bytes_of(rows))
            self._file.flush()
        except OSError as error:
            raise Error(
                f"checking a binary needs temporary files of up to twice the size of the KV cache "
                f"({error.strerror}); set TMPDIR to a folder with more room"
            ) from error
        return places, offset


def _bytes_of(rows: Tensor) -> memoryview:
    return rows.view(torch.uint8).numpy().data
