"""Gated DeltaNet's recurrence on the `torch` back end, in PyTorch and through the C kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import Ids
from logitpack.backends.interface import Batch, Keys
from logitpack.backends.torch.kernels import Kernels
from logitpack.backends.torch.packed import array
from logitpack.layers.architecture import DeltaNet
from logitpack.layers.delta_rule import Ancestry, DeltaInputs, delta_rule

# Gives a layer's outputs for one batch, and writes the batch's rows to that layer's KV cache.
DeltaRule = Callable[[DeltaInputs, Tensor], Tensor]

_BLOCK = {"cpu": 64, "cuda": 256}
_LARGEST_HEAD = 1024  # As in kernels/cpu/kernels.h.


class BlockedDeltaRule:
    """Takes the slots in blocks, each with only the earlier keys that some slot in it sees."""

    def __init__(self, batch: Batch, taps: int, device: torch.device) -> None:
        def tensor(keys: Keys, start: int) -> Tensor:
            spans = np.maximum(np.stack(keys[1:3]) - start, 0)
            return torch.from_numpy(np.stack([keys.rows, *spans, keys.cache_ids])).to(device)

        self._blocks: list[tuple[slice, Tensor, Tensor | None, Ancestry]] = []
        slots, size = np.arange(len(batch.input_ids)), _BLOCK[device.type]
        for start in range(0, len(slots), size):
            block = slice(start, start + size)
            own = tensor(batch.own.where(slots[block]), start)
            keys = Keys.concatenate([batch.cached, batch.own.where(slots[:start])])
            keys = keys.where((keys.start_ids < start + size) & (keys.end_ids > start))
            earlier = tensor(keys.where(keys.cache_ids.argsort()), start)
            rows, spans = (earlier[0], earlier[1:]) if len(keys.rows) else (None, None)
            self._blocks.append((block, own[0].long(), rows, Ancestry(own[1:], spans, taps)))

    def __call__(self, inputs: DeltaInputs, cache: Tensor) -> Tensor:
        outputs = []
        for block, own_rows, earlier_rows, ancestry in self._blocks:
            part = inputs._replace(
                projected=inputs.projected[block],
                strength=inputs.strength[block],
                log_decay=inputs.log_decay[block],
            )
            earlier = None if earlier_rows is None else cache.index_select(0, earlier_rows)
            mixed, fresh = delta_rule(part, ancestry, earlier)
            cache.index_copy_(0, own_rows, fresh)
            outputs.append(mixed)
        return torch.cat(outputs)


class NativeDeltaRule:
    """The kernel folds long paths into a recurrent state, so its time grows only with the batch."""

    def __init__(self, batch: Batch, kernels: Kernels) -> None:
        keys = Keys.concatenate([batch.own, batch.cached])
        self._kernels = kernels
        self._keys = np.stack([keys.rows, _parents(keys), keys.end_ids, keys.cache_ids])

    @staticmethod
    def computes(shape: DeltaNet) -> bool:
        """Whether the kernel knows every setting of `shape`, and has room for its heads."""
        known = {"key_heads", "key_dim", "value_heads", "value_dim", "taps"}
        return vars(shape).keys() <= known and max(shape.key_dim, shape.value_dim) <= _LARGEST_HEAD

    def __call__(self, inputs: DeltaInputs, cache: Tensor) -> Tensor:
        shape, projected, convolution, strength, log_decay = inputs
        outputs = projected.new_empty(len(projected), shape.value_heads, shape.value_dim)
        self._kernels.delta_rule(
            array(projected),
            array(convolution.T),
            array(strength),
            array(log_decay),
            self._keys,
            cache.numpy(),
            outputs.numpy(),
            shape.key_heads,
            shape.key_dim,
            torch.get_num_threads(),
        )
        return outputs.flatten(1)


def _parents(keys: Keys) -> Ids:
    """The index of the key one position earlier that each key's first slot sees, or -1."""
    # The spans of the keys at one position do not overlap, so the latest to start is the one.
    places = (keys.cache_ids.astype(np.int64) << 32) + keys.start_ids
    order = places.argsort()
    found = order[places[order].searchsorted(places - (1 << 32), "right") - 1]
    return np.where(keys.cache_ids > 0, found, -1).astype(np.int32)
