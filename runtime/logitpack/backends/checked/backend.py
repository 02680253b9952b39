"""A compiled back end that tells its device how to probe the graphs that are about to run."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from logitpack.arrays import Floats, Ids
from logitpack.backends.backend import ShardSummaries
from logitpack.backends.batch import Batch, Bucket, Phase
from logitpack.backends.checked import probe
from logitpack.backends.checked.device import CheckedDevice
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.compiled.graphs import TARGETS
from logitpack.backends.config import EngineConfig
from logitpack.backends.device import CompilingDevice
from logitpack.errors import InputError
from logitpack.layers.quantization import NamedWeights
from logitpack_compiler.graph import Graph

CHECK_BINARIES = "LOGITPACK_CHECK_BINARIES"

Head = Callable[[CompiledBackend, Ids], object]  # It reads some slots of the last forward.


def checks_binaries(config: EngineConfig) -> bool:
    """By default only on NeuronCores, since XLA's compiler for CPUs is not in doubt."""
    setting = os.environ.get(CHECK_BINARIES, "")
    if setting not in ("", "0", "1"):
        raise InputError(f"{CHECK_BINARIES} must be 0 or 1, not {setting!r}")
    asked = setting == "1" if setting else config.capabilities.on_neuron_cores
    return asked or config.tuning.on_trial


class CheckedBackend(CompiledBackend):
    def __init__(self, config: EngineConfig, device: CompilingDevice) -> None:
        self._checked = CheckedDevice(device, config, checks_binaries(config))
        super().__init__(config.model(), config.layout, self._checked)
        # The phase, bucket and hidden layers of the last forward, which a probe repeats.
        self._shape: tuple[Phase, Bucket, tuple[int, ...]] = "prefill", self._layout.buckets[0], ()
        self._has_weights = False

    def load(self, weights: NamedWeights) -> None:
        """A check needs the weights, so the graphs that are ready by now are checked here."""
        super().load(weights)
        if not self._has_weights:
            names = [graph.name for graph in self._graphs.first_needed(decode=False)]
            head = partial(self._summarise, top_k=1, entropy=False)
            self._checked.check(
                [n for n in names if n in self._prepared], lambda: self._probe(head)
            )
            self._has_weights = True

    def forward(self, batch: Batch) -> None:
        self._checked.probe = self._probe
        super().forward(batch)

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        self._probe_with(lambda backend, slots: backend.hidden_states(slots, layer))
        return super().hidden_states(slots, layer)

    def logits(self, slots: Ids) -> Floats:
        self._probe_with(CompiledBackend.logits)
        return super().logits(slots)

    def summarise(
        self, slots: Ids, top_k: int, rows: Ids, targets: Ids, entropy: bool
    ) -> ShardSummaries:
        self._probe_with(partial(self._summarise, top_k=top_k, entropy=entropy))
        return super().summarise(slots, top_k, rows, targets, entropy)

    def _graphs_of(self, batch: Batch, bucket: Bucket) -> list[Graph]:
        self._shape = batch.phase, bucket, batch.hidden_layers
        return super()._graphs_of(batch, bucket)

    def _probe_with(self, head: Head) -> None:
        self._checked.probe = partial(self._probe, head)

    def _probe(self, head: Head | None = None) -> None:
        """This may interrupt a forward, so it runs in a back end of its own on the same device."""
        backend = CompiledBackend(self._model, self._layout, self._checked)
        for batch in probe.batches(*self._shape, self._model.architecture, self._layout):
            backend.forward(batch)
        if head:
            head(backend, batch.wanted)

    def _summarise(self, backend: CompiledBackend, slots: Ids, top_k: int, entropy: bool) -> None:
        rows = np.arange(len(slots), dtype=np.int32).repeat(TARGETS)
        targets = np.random.default_rng(0).integers(self.vocab_size, size=len(rows), dtype=np.int32)
        backend.summarise(slots, top_k, rows, targets, entropy)
