"""A model whose `max_length` grows when a request needs it."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.choice import choose
from logitpack.backends.fitting import CORE_BYTES
from logitpack.checkpoints.location import Hub
from logitpack.errors import InputError
from logitpack.loading import load_from_hub, plan
from logitpack.model import Model

_log = logging.getLogger("logitpack")
_PLANNING = (
    "revision",
    "backend",
    "device",
    "dtype",
    "tp_degree",
    "buckets",
    "layers_per_graph",
    "gguf_file",
    "quantization",
)


class GrowingModel:
    """Starts at the default `max_length`, since a larger one makes short requests cost more.

    The options are those of `load_from_hub`. If they name a `max_length`, it never changes.
    """

    def __init__(self, name: str, hub: Hub, options: Mapping[str, Any]) -> None:
        self._name, self._hub, self._options = name, hub, options
        self.model = load_from_hub(name, hub, **options)

    def limit(self, wanted: int) -> int:
        """The largest `max_length` up to `wanted` that memory allows, found by halving."""
        if self._options.get("max_length") is not None:
            return self.model.max_length
        length = wanted
        while length > self.model.max_length and not self._fits(length):
            length = max(length // 2, self.model.max_length)
        return length

    def reserve(self, length: int, limit: int) -> Model:
        """The model, loaded again if it cannot hold `length` tokens, or `limit` if that is less."""
        if min(length, limit) > self.model.max_length:
            # Powers of two let later runs find their graphs in the compile cache.
            grown = min(1 << (length - 1).bit_length(), limit)
            _log.info("loading the model again with max_length=%d, for a long request", grown)
            self.model.close()
            same = {"max_length": grown, "tokenizer": self.model.tokenizer}
            self.model = load_from_hub(self._name, self._hub, **{**self._options, **same})
        return self.model

    def _fits(self, length: int) -> bool:
        options = {name: self._options[name] for name in _PLANNING if name in self._options}
        try:
            engine_config = plan(self._name, hub=self._hub, max_length=length, **options)
        except InputError:  # No tp_degree fits it on the chip.
            return False
        uses = engine_config.memory_per_core()
        backend, device = choose(options.get("backend", "auto"), options.get("device"))
        if BACKENDS[backend].on_neuron_cores:
            return sum(uses.values()) <= CORE_BYTES
        if not BACKENDS[backend].compiles:  # Eager attention never holds all the scores at once.
            del uses["working memory"]
        copies = engine_config.layout.tp_degree * self.model.info["dp_degree"]
        return bool(copies * sum(uses.values()) <= 0.8 * _memory_bytes(device))


def _memory_bytes(device: torch.device | None) -> int:
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
