"""ModernBERT: an encoder with rotation, a gated feed-forward network, and mostly local layers."""

from dataclasses import replace

import torch

from logitpack.families import encoder, family, llama
from logitpack.families.config import Config, by_layer_type, read_rotary
from logitpack.families.family import ClassifierHead, Family, Pooled, Projection, fused
from logitpack.layers.architecture import Architecture, Bias, Layer

_ENDS = {
    "embedding.tokens": "embeddings.tok_embeddings",
    "embedding.norm": "embeddings.norm",
    "decoder.final.norm": "final_norm",
    "head_transform.dense": "head.dense",
    "head_transform.norm": "head.norm",
    "head": "decoder",
}
_POOLINGS: dict[str, Pooled] = {"cls": "cls", "mean": "mean"}


@family.register("modernbert")
def describe_modernbert(config: Config) -> Family:
    config.assume(vocab_size=50368, intermediate_size=1152, num_hidden_layers=22)
    config.assume(max_position_embeddings=8192)
    base = encoder.architecture(config, "hidden_activation")
    flags: dict[Bias, bool] = {
        "qkv": config.flag("attention_bias", False),
        "output": config.flag("attention_bias", False),
        "feed_forward": config.flag("mlp_bias", False),
        "head": config.flag("decoder_bias", True),
        "head_transform": config.flag("classifier_bias", False),
    }
    base = replace(
        base,
        layers=_layers(config, base),
        norm_eps=config.number("norm_eps", 1e-5),
        norm_bias=config.flag("norm_bias", False),
        norm_at="input",
        final_norm=True,
        gated=True,
        biases=tuple(bias for bias in flags if flags[bias]),
        learned_positions=False,
        head_transform=config.activation("classifier_activation", "gelu"),
    )
    qkv = dict(zip(family.QUERY_KEY_VALUE, torch.arange(3 * base.width).chunk(3), strict=True))
    gate, up = torch.arange(2 * base.inner).chunk(2)
    block = {
        "attention_norms.input": "attn_norm",
        **fused("attn.Wqkv", qkv),
        "attention.output": "attn.Wo",
        "feed_forward_norms.input": "mlp_norm",
        **fused("mlp.Wi", {"feed_forward.gate": gate, "feed_forward.up": up}),
        "feed_forward.down": "mlp.Wo",
    }
    sources = {**_ENDS, **family.each_block(len(base.layers), "layers.{}", block)}
    first = Projection(
        "head.dense", base.width, flags["head_transform"], base.head_transform, "head.norm"
    )
    pooling = config.choice("classifier_pooling", _POOLINGS, "cls")
    classifier = ClassifierHead(pooling, "classifier", True, (first,))
    return encoder.family(config, base, "model", sources, classifier)


def _layers(config: Config, base: Architecture) -> tuple[Layer, ...]:
    thetas = config.number("global_rope_theta", 160000.0), config.number("local_rope_theta", 1e4)
    full, local = (
        read_rotary(config, base.head_dim, 0, settings=each | config.section("rope_scaling")).rotary
        for each in by_layer_type(config, *thetas)
    )
    window = config.size("local_attention", default=128) // 2 + 1
    period, depth = config.size("global_attn_every_n_layers", default=3), len(base.layers)
    sliding = llama.sliding_layers(config, [index % period > 0 for index in range(depth)])
    scale = base.head_dim**-0.5
    first, *rest = (Layer(scale, local, window) if each else Layer(scale, full) for each in sliding)
    return replace(first, attention_norm=False), *rest
