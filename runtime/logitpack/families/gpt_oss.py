"""gpt-oss: attention sinks, a window in every other layer, and experts with clamped gates."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families.config import Config, rotary_settings
from logitpack.families.family import Family, expert_sources, in_every_layer, read_mixture, register
from logitpack.layers.architecture import ClampedGate

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@register("gpt_oss")
def describe_gpt_oss(config: Config) -> Family:
    config.assume(attention_bias=True, head_dim=64, num_experts_per_tok=4, num_key_value_heads=8)
    config.assume(rms_norm_eps=1e-5, rope_theta=150000.0)
    base = llama.architecture(config, rotary_settings=rotary_settings(config) or _YARN)
    sliding = llama.sliding_layers(config, [index % 2 == 0 for index in range(len(base.layers))])
    base = llama.with_window(base, config.optional_size("sliding_window", 128), sliding)
    base = replace(base, sinks=True, biases=llama.attention_biases(config))

    gate = ClampedGate(config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702))
    mixture = replace(read_mixture(config, base.inner), biased=True, clamped_gate=gate)
    sources = expert_sources(mixture, "mlp.router", interleaved=True)
    block = {**llama.BLOCK, **sources, "attention": "self_attn"}  # The last holds the sinks.
    return llama.family(config, in_every_layer(base, mixture), block)
