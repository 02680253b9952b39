"""OLMoE: Llama, with experts, and with norms across all heads' queries and keys."""

from dataclasses import replace

from logitpack.families import _experts, llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(num_experts_per_tok=8, rms_norm_eps=1e-5)
    biases = llama.attention_biases(config)
    base = replace(llama.architecture(config), qk_norm="all_heads", biases=biases)
    mixture = _experts.read_mixture(config, base.inner)
    mixture = replace(mixture, renormalised=config.flag("norm_topk_prob", False))
    block = {**llama.BLOCK, **_experts.sources(mixture)}
    return llama.family(config, _experts.in_every_layer(base, mixture), block)
