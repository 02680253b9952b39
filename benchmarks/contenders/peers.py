"""The other ways to get the same answers.

All are lm-eval's `hf` back end, with its sorting and logits cache. They differ in how a batch of
ids becomes logits.
"""

import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders.contender import Absent, Contender, Setup, peer_module

_SCORING = ("loglikelihood", "loglikelihood_rolling", "logits")
_AMPS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class Hf(Contender):
    batch_sizes = (1, 2, 4, 8, 16, 32, 64)

    def __init__(self, setup: Setup) -> None:
        self.lm = peer_module("lm_eval.models.huggingface").HFLM(
            setup.model, dtype=setup.dtype, device=setup.device, max_length=setup.max_length
        )

    @torch.no_grad()
    def logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.lm.model(ids.to(self.lm.device), use_cache=False).logits
        return logits


class TokenLoop(Hf):
    """One call per position with a key/value cache, as a model that returns only its last needs."""

    kinds, sampled, batch_sizes = _SCORING, True, (64, 32, 16, 8, 4, 2, 1)  # type: ignore[assignment]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.lm.backend != "causal":
            raise Absent("it is for models without an encoder")
        self.lm._model_call = self.logits

    @torch.no_grad()
    def logits(self, ids: Tensor) -> Tensor:
        return torch.cat(list(steps(self.lm.model, ids.to(self.lm.device))), 1)


def steps(model: Any, ids: Tensor) -> Iterator[Tensor]:
    """The logits [batch, 1, vocabulary] of each position in turn."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters  # in late transformers 5
    cache = peer_module("transformers").DynamicCache(config=model.config)
    keywords = {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}
    return (model(column, **keywords).logits for column in ids.split(1, dim=1))


class _Neuronx(Contender):
    """transformers-neuronx. Batch sizes are compiled, and share one copy of the weights."""

    kinds, needs_neuron = _SCORING, True  # type: ignore[assignment]

    def __init__(self, setup: Setup, all_logits: bool) -> None:
        library = peer_module("transformers_neuronx")
        if "neuron" not in setup.backend:
            raise Absent(f"logitpack is on the {setup.backend} back end, not on NeuronCores")
        # It finishes a context that is longer than its buckets one token at a time, so none may be.
        lengths = [2**power for power in range(5, max(setup.longest - 1, 127).bit_length() + 1)]
        self._compiled = sorted(setup.batch_sizes or self.batch_sizes)
        self._model = library.NeuronAutoModelForCausalLM.from_pretrained(
            setup.model,
            amp=_AMPS[setup.dtype],
            tp_degree=setup.tp_degree,
            batch_size=self._compiled,
            n_positions=lengths[-1],
            context_length_estimate=lengths if all_logits else 0,
            neuron_config=library.NeuronConfig(output_all_logits=all_logits),
        )
        self._model.to_neuron()
        config = peer_module("transformers").AutoConfig.from_pretrained(setup.model)
        self._vocab = config.vocab_size
        shell = SimpleNamespace(config=config, device=torch.device("cpu"), name_or_path=setup.model)
        self.lm = peer_module("lm_eval.models.huggingface").HFLM(shell, max_length=setup.max_length)
        self.lm._model_call = self.logits

    @torch.no_grad()
    def logits(self, ids: Tensor) -> Tensor:
        parts = []
        for rows in ids.split(self._compiled[-1]):
            size = next(size for size in self._compiled if size >= len(rows))
            padded = torch.cat([rows, rows.new_zeros(size - len(rows), rows.shape[1])])
            parts.append(self._forward(padded)[: len(rows), :, : self._vocab])
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _forward(self, ids: Tensor) -> Tensor:
        raise NotImplementedError


class NeuronxLoop(_Neuronx):
    sampled, batch_sizes = True, (16, 4, 1)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, all_logits=False)

    def _forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], dtype=torch.int32).split(1)
        columns = zip(ids.split(1, dim=1), positions, strict=True)
        return torch.stack([self._model(column, cache_ids=at) for column, at in columns], 1)


class NeuronxAllLogits(_Neuronx):
    batch_sizes = (1, 2, 4, 8)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, all_logits=True)

    def _forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self._model(ids)
        return logits[:, None] if ids.shape[1] == 1 else logits[:, : ids.shape[1]]


PEERS: dict[str, type[Contender]] = {
    "hf": Hf,
    "loop": TokenLoop,
    "neuronx-loop": NeuronxLoop,
    "neuronx-all-logits": NeuronxAllLogits,
}
