"""Stands in for transformers-neuronx 0.13: its shapes and limits, with transformers' arithmetic.

It claims the cores of the stand-in libnrt, so it fails while another process holds them.
"""

from dataclasses import dataclass

import torch
import transformers

from logitpack.backends.devices.neuron import shared_runtime


@dataclass
class NeuronConfig:
    output_all_logits: bool = False


class NeuronAutoModelForCausalLM:
    @classmethod
    def from_pretrained(cls, name, **options):
        return _Model(name, **options)


class _Model:
    def __init__(
        self,
        name,
        *,
        amp,
        tp_degree,
        batch_size,
        n_positions,
        context_length_estimate,
        neuron_config,
    ):
        assert amp == "f32"
        self._buckets = context_length_estimate or []
        assert max(self._buckets, default=0) <= n_positions
        self._name, self._degree, self._all = name, tp_degree, neuron_config.output_all_logits
        self._cached = {
            size: torch.zeros(size, n_positions, dtype=torch.long) for size in batch_size
        }

    def to_neuron(self):
        shared_runtime(self._degree)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(self._name)

    def __call__(self, input_ids, cache_ids=None):
        batch, length = input_ids.shape
        cache_ids = torch.arange(length, dtype=torch.int32) if cache_ids is None else cache_ids
        assert (cache_ids.dtype, cache_ids.shape) == (torch.int32, (length,))
        self._cached[batch][:, cache_ids] = input_ids
        logits = self._model(self._cached[batch][:, : cache_ids[-1] + 1]).logits
        if self._all and 1 < length <= max(self._buckets):
            return torch.nn.functional.pad(logits, (0, 1))  # it leaves the vocabulary padded
        return logits[:, -1]
