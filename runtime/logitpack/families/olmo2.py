"""OLMo 2: Llama, with norms after each branch and across all heads' queries and keys."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family

BLOCK = llama.BLOCK | {
    "attention_norms.output": "post_attention_layernorm",
    "feed_forward_norms.output": "post_feedforward_layernorm",
}


def describe(config: Config) -> Family:
    config.assume(rms_norm_eps=1e-5)
    base, biases = llama.architecture(config), llama.attention_biases(config)
    architecture = replace(base, norm_at="output", qk_norm="all_heads", biases=biases)
    return llama.family(config, architecture, BLOCK)
