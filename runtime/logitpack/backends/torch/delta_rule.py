"""Gated DeltaNet's recurrence on the `torch` back end: in PyTorch, and through a C kernel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_ROW, Ids
from logitpack.backends.interface import Batch, Keys
from logitpack.backends.torch.kernels import Kernels, array
from logitpack.layers.delta_rule import Ancestry, DeltaInputs, States, delta_rule

_BLOCK = {"cpu": 64, "cuda": 256}

# It takes a layer's inputs, rows and states, writes the batch's rows, and gives the outputs.
DeltaRule = Callable[[DeltaInputs, Tensor, Tensor], Tensor]


class _Block(NamedTuple):
    slots: slice
    own_rows: Tensor
    earlier_rows: Tensor | None
    states: Tensor | None  # The block reads these rows of the layer's states.
    chosen: Tensor | None  # as in `States`
    ancestry: Ancestry


class BlockedDeltaRule:
    """Takes the slots in blocks, each with only the earlier keys that some slot in it sees."""

    def __init__(self, batch: Batch, taps: int, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        def listed(keys: Keys, start: int) -> Tensor:
            spans = np.maximum(np.stack(keys[1:3]) - start, 0)
            return tensor(np.stack([keys.rows, *spans, keys.cache_ids]))

        self._blocks: list[_Block] = []
        slots, size = np.arange(len(batch.input_ids)), _BLOCK[device.type]
        for start in range(0, len(slots), size):
            block = slice(start, start + size)
            own = listed(batch.own.where(slots[block]), start)
            starts, lengths = _starts(batch)[:, block]
            keys = Keys.concatenate([batch.cached, batch.own.where(slots[:start])])
            is_seen = (keys.start_ids < start + size) & (keys.end_ids > start)
            keys = keys.where(is_seen & (keys.cache_ids >= lengths.min()))
            earlier = listed(keys.where(keys.cache_ids.argsort()), start)
            rows, spans = (earlier[0], earlier[1:]) if len(keys.rows) else (None, None)
            states = chosen = None
            if lengths.any() and batch.phase == "decode":
                states = tensor(starts)
            elif lengths.any():
                states, chosen = map(tensor, np.unique(starts, return_inverse=True))
            ancestry = Ancestry(own[1:], spans, tensor(lengths), taps)
            self._blocks.append(_Block(block, own[0].long(), rows, states, chosen, ancestry))

    def __call__(self, inputs: DeltaInputs, cache: Tensor, states: Tensor) -> Tensor:
        outputs = []
        for block in self._blocks:
            part = inputs._replace(
                projected=inputs.projected[block.slots],
                strength=inputs.strength[block.slots],
                log_decay=inputs.log_decay[block.slots],
            )
            earlier = None if block.earlier_rows is None else cache[block.earlier_rows]
            read = None if block.states is None else States(states[block.states], block.chosen)
            mixed, fresh = delta_rule(part, block.ancestry, earlier, read)
            cache.index_copy_(0, block.own_rows, fresh)
            outputs.append(mixed)
        return torch.cat(outputs)


class NativeDeltaRule:
    def __init__(self, batch: Batch, kernels: Kernels) -> None:
        self._kernels, self._keys = kernels, delta_keys(batch)

    def __call__(self, inputs: DeltaInputs, cache: Tensor, states: Tensor) -> Tensor:
        shape, projected, convolution, strength, log_decay = inputs
        outputs = projected.new_empty(len(projected), shape.value_heads, shape.value_dim)
        self._kernels.delta_rule(
            array(projected),
            array(convolution.T),
            array(strength),
            array(log_decay),
            self._keys,
            cache.numpy(),
            states.numpy(),
            outputs.numpy(),
            shape.key_heads,
            shape.key_dim,
            torch.get_num_threads(),
        )
        return outputs.flatten(1)


def delta_keys(batch: Batch) -> Ids:
    """The keys as the kernel of gated DeltaNet takes them."""
    keys = Keys.concatenate([batch.own, batch.cached])
    table = np.zeros((6, len(keys.rows)), np.int32)
    table[:4] = keys.rows, _parents(keys), keys.end_ids, keys.cache_ids
    table[4:, : len(batch.input_ids)] = _starts(batch)
    return table


def _starts(batch: Batch) -> Ids:
    """[2, slots]: the state that each token starts from, and the number of tokens in it."""
    if batch.local is None:
        return np.tile(np.array([[NO_ROW], [0]], np.int32), len(batch.input_ids))
    return np.stack([batch.local.states, batch.local.state_lengths])


def _parents(keys: Keys) -> Ids:
    """The index of the key one position earlier that each key's first slot sees, or -1."""
    # The spans of the keys at one position do not overlap, so only the latest to start can be it.
    places = (keys.cache_ids.astype(np.int64) << 32) + keys.start_ids
    order = places.argsort()
    found = order[places[order].searchsorted(places - (1 << 32), "right") - 1]
    is_seen = (keys.cache_ids[found] == keys.cache_ids - 1) & (keys.end_ids[found] > keys.start_ids)
    return np.where(is_seen, found, -1).astype(np.int32)
