"""The names of transformers-neuronx, over logitpack. See docs/migrating.md."""

from logitpack.integrations.transformers_neuronx.config import (
    GQA,
    ContinuousBatchingConfig,
    GenerationConfig,
    Layout,
    NeuronConfig,
    QuantizationConfig,
    SparseAttnConfig,
)
from logitpack.integrations.transformers_neuronx.families import (
    BloomForSampling,
    GPT2ForSampling,
    GPT2ForSamplingWithContextBroadcasting,
    GPTJForSampling,
    GPTNeoXForSampling,
    LlamaForSampling,
    MistralForSampling,
    MixtralForSampling,
    NeuronAutoModelForCausalLM,
    OPTForSampling,
)
from logitpack.integrations.transformers_neuronx.generation_utils import (
    HuggingFaceGenerationModelAdapter,
)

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
