"""transformers' `generate` for the classes of transformers-neuronx."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PretrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from logitpack.errors import InputError
from logitpack.integrations._adapting import refuse
from logitpack.integrations.transformers import LogitpackModel
from logitpack.integrations.transformers_neuronx.model import NeuronModelBase


class HuggingFaceGenerationModelAdapter(LogitpackModel):
    def __init__(self, config: Any, model: NeuronModelBase) -> None:
        if not isinstance(config, PretrainedConfig) or not isinstance(model, NeuronModelBase):
            raise InputError("expected a transformers config, and then a ForSampling model")
        super().__init__(model.runtime, GenerationConfig.from_model_config(config))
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
