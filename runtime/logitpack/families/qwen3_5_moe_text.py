"""Qwen3.5's text model with experts in every layer, beside a gated expert that all tokens share."""

from dataclasses import replace

from logitpack.families import _experts, llama, qwen3_5_text
from logitpack.families._config import Config
from logitpack.families._family import Family

SHARED_EXPERT = {
    "feed_forward.gate": "mlp.shared_expert.gate_proj",
    "feed_forward.up": "mlp.shared_expert.up_proj",
    "feed_forward.down": "mlp.shared_expert.down_proj",
    "mixture.shared_gate": "mlp.shared_expert_gate",
}


def describe(config: Config) -> Family:
    inner = config.size("shared_expert_intermediate_size", default=512)
    config.assume(num_key_value_heads=2, num_experts_per_tok=8, intermediate_size=inner)
    mixture = _experts.read_mixture(config, config.size("moe_intermediate_size", default=512))
    mixture = replace(mixture, renormalised=True, shared="gated")
    base = replace(qwen3_5_text.architecture(config), inner=inner)
    block = {**llama.BLOCK, **SHARED_EXPERT, **_experts.sources(mixture)}
    return qwen3_5_text.family(config, _experts.in_every_layer(base, mixture), block)
