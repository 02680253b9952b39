"""The classes of transformers-neuronx, over logitpack.

Those of the families differ only in the arguments of `sample`, and in whether it stops at an EOS.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PretrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from logitpack.arguments import integer, listed, number
from logitpack.errors import InputError
from logitpack.integrations.transformers import LogitpackModel
from logitpack.integrations.transformers_arguments import (
    id_batch,
    integers,
    padded,
    refuse,
    split_hub,
)
from logitpack.integrations.transformers_neuronx.config import (
    GQA,
    ContinuousBatchingConfig,
    GenerationConfig,
    Layout,
    NeuronConfig,
    QuantizationConfig,
    SparseAttnConfig,
    sizes,
)
from logitpack.integrations.transformers_neuronx.model import NeuronModelBase, read_config
from logitpack.options import Name

__all__ = [
    "GQA",
    "BloomForSampling",
    "ContinuousBatchingConfig",
    "GPT2ForSampling",
    "GPT2ForSamplingWithContextBroadcasting",
    "GPTJForSampling",
    "GPTNeoXForSampling",
    "GenerationConfig",
    "HuggingFaceGenerationModelAdapter",
    "Layout",
    "LlamaForSampling",
    "MistralForSampling",
    "MixtralForSampling",
    "NeuronAutoModelForCausalLM",
    "NeuronConfig",
    "OPTForSampling",
    "QuantizationConfig",
    "SparseAttnConfig",
]


class _Sampling(NeuronModelBase):
    _stops_at_eos = True  # If False, the EOS is never sampled, so every row reaches its length.

    def sample(
        self,
        input_ids: Tensor,
        sequence_length: int,
        cache_ids: Any = None,
        start_ids: Any = None,
        top_k: int | None = 50,
        top_p: float | None = 1.0,
        eos_token_override: int | list[int] | None = None,
        temperature: float = 1.0,
        streamer: Any = None,
        stopping_criteria_list: Any = None,
        no_repeat_ngram_size: int | None = None,
        output_scores: bool = False,
        **others: Any,
    ) -> Any:
        """Return `input_ids` with sampled tokens after them, up to `sequence_length` in all.

        With `output_scores`, the result is a pair whose second part lists each step's logits.
        Stopping criteria receive the sequences so far, but no probabilities.
        """
        refuse(others)
        input_ids = id_batch("input_ids", input_ids)
        temperature = number("temperature", temperature, "above 0", lambda value: value > 0)
        top_p = number("top_p", 1 if top_p is None else top_p, "from 0 to 1", lambda p: 0 <= p <= 1)
        criteria = listed("stopping_criteria_list", stopping_criteria_list or [])
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise InputError("streamer must have the methods put and end")
        rows = self._history.read(input_ids, cache_ids, start_ids)
        budget = integer("sequence_length", sequence_length, 1) - max(len(r.cached) for r in rows)
        if budget < 1:
            return (input_ids, []) if output_scores else input_ids
        eos = self.config.eos_token_id if eos_token_override is None else eos_token_override
        eos = None if eos is None else integers("eos_token_override", eos).flatten().tolist()
        ids, mask = padded([row.tokens for row in rows], "left")
        # The config is blank because transformers-neuronx ignores generation_config.json.
        output = LogitpackModel(self.runtime, transformers.GenerationConfig()).generate(
            ids,
            attention_mask=mask,
            max_new_tokens=budget,
            min_new_tokens=None if self._stops_at_eos else budget,
            do_sample=True,
            top_k=top_k or 0,
            top_p=top_p,
            temperature=temperature,
            no_repeat_ngram_size=no_repeat_ngram_size or 0,
            eos_token_id=eos,
            pad_token_id=eos[0] if eos else None,
            streamer=None if streamer is None else _Streamer(streamer, input_ids),
            stopping_criteria=criteria,
            return_dict_in_generate=True,
            output_logits=output_scores,
        )
        drawn = output.sequences[:, ids.shape[1] :]
        tails = zip(rows, drawn.tolist(), strict=True)
        self._history.keep([row._replace(cached=row.cached + tail) for row, tail in tails])
        sequences = torch.cat([input_ids, drawn], 1)
        if not output_scores:
            return sequences
        if not self._stops_at_eos and eos is not None:
            for logits in output.logits:
                logits[:, eos] = -torch.inf
        return sequences, list(output.logits)


class _SamplingWithoutEos(_Sampling):
    _stops_at_eos = False

    def sample(  # type: ignore[override]
        self,
        input_ids: Tensor,
        sequence_length: int,
        start_ids: Any = None,
        top_k: int | None = 50,
        streamer: Any = None,
        **options: Any,
    ) -> Any:
        """Sample as `LlamaForSampling` does, but always up to `sequence_length`."""
        options |= {"start_ids": start_ids, "top_k": top_k, "streamer": streamer}
        return super().sample(input_ids, sequence_length, **options)


class BloomForSampling(_SamplingWithoutEos):
    """A Bloom model, with the methods of `LlamaForSampling`."""


class GPT2ForSampling(_SamplingWithoutEos):
    """A GPT-2 model, with the methods of `LlamaForSampling`."""


class GPTJForSampling(_SamplingWithoutEos):
    """A GPT-J model, with the methods of `LlamaForSampling`."""


class GPTNeoXForSampling(_SamplingWithoutEos):
    """A GPT-NeoX model, with the methods of `LlamaForSampling`."""


class OPTForSampling(_SamplingWithoutEos):
    """An OPT model, with the methods of `LlamaForSampling`."""


class LlamaForSampling(_Sampling):
    """A model with the interface of transformers-neuronx.

    Make it with `from_pretrained`, and call `to_neuron` before you use it. On a host without a
    chip, PyTorch runs it. The classes of the other families have the same methods.
    """


class MistralForSampling(_Sampling):
    """A Mistral model, with the methods of `LlamaForSampling`."""

    def sample(self, input_ids: Tensor, sequence_length: int, *others: Any, **options: Any) -> Any:
        """Sample as `LlamaForSampling` does, but with no `cache_ids` before `start_ids`."""
        if others:
            others = (None, *others)
        return super().sample(input_ids, sequence_length, *others, **options)


class MixtralForSampling(MistralForSampling):
    """A Mixtral model, with the methods of `MistralForSampling`."""


class GPT2ForSamplingWithContextBroadcasting(_Sampling):
    """A GPT-2 model whose `sample` continues each prompt as many times as fill `batch_size`."""

    _stops_at_eos = False

    def sample(  # type: ignore[override]
        self,
        input_ids: Tensor,
        sequence_length: int,
        cache_ids: Any = None,
        start_ids: Any = None,
        top_k: int | None = 50,
        streamer: Any = None,
        output_scores: bool = False,
        **options: Any,
    ) -> Any:
        input_ids = id_batch("input_ids", input_ids)
        times = max(max(sizes("batch_size", self.config.batch_size)) // len(input_ids), 1)
        if getattr(cache_ids, "ndim", 0) == 2:
            cache_ids = integers("cache_ids", cache_ids).repeat_interleave(times, 0)
        if start_ids is not None:
            start_ids = integers("start_ids", start_ids).repeat_interleave(times)
        input_ids = input_ids.repeat_interleave(times, 0)
        options |= {"streamer": streamer, "output_scores": output_scores}
        return super().sample(input_ids, sequence_length, cache_ids, start_ids, top_k, **options)


_CLASSES: dict[str, type[_Sampling]] = {
    "bloom": BloomForSampling,
    "gpt2": GPT2ForSamplingWithContextBroadcasting,
    "gpt_neox": GPTNeoXForSampling,
    "gptj": GPTJForSampling,
    "mistral": MistralForSampling,
    "mixtral": MixtralForSampling,
    "opt": OPTForSampling,
}


class NeuronAutoModelForCausalLM:
    """Chooses the class that fits a checkpoint."""

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: Name, **options: Any) -> _Sampling:
        """Make a model of its family's class. One that only logitpack has gets Llama's."""
        name = pretrained_model_name_or_path
        hub, _ = split_hub(name, options)
        family = read_config(name, options, hub).model_type
        return _CLASSES.get(family, LlamaForSampling).from_pretrained(name, **options)


class _Streamer:
    """transformers-neuronx sends a streamer no prompt, and each new token as [batch, 1]."""

    def __init__(self, streamer: Any, prompts: Tensor) -> None:
        self._streamer, self._sequences = streamer, prompts

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # The prompt has two axes.
            self._sequences = torch.cat([self._sequences, tokens[:, None]], 1)
            whole = getattr(self._streamer, "response_with_prefix", False)
            self._streamer.put(self._sequences if whole else tokens[:, None])

    def end(self) -> None:
        self._streamer.end()


class HuggingFaceGenerationModelAdapter(LogitpackModel):
    """Gives transformers' `generate` to a `ForSampling` model, once its `to_neuron` has run."""

    def __init__(self, config: Any, model: NeuronModelBase) -> None:
        if not isinstance(config, PretrainedConfig) or not isinstance(model, NeuronModelBase):
            raise InputError("expected a transformers config, and then a ForSampling model")
        super().__init__(model.runtime, transformers.GenerationConfig.from_model_config(config))
        self.model = model

    def reset_generation(self) -> None:
        """`generate` keeps nothing between calls."""

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        cache_ids: Tensor | None = None,
        start_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """With `cache_ids` or `start_ids`, the model's own call; otherwise that of transformers."""
        if cache_ids is None and start_ids is None:
            return super().forward(input_ids, attention_mask, **options)
        as_dict = options.pop("return_dict", False)
        refuse(options | {"attention_mask together with cache_ids or start_ids": attention_mask})
        logits = self.model(input_ids, cache_ids, start_ids)
        logits = logits[:, None] if logits.ndim == 2 else logits
        return CausalLMOutputWithPast(logits=logits) if as_dict else (logits,)
