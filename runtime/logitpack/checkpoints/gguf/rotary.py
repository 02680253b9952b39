"""The rotation that llama.cpp computes from a GGUF file, under transformers' names."""

import math

from logitpack.checkpoints.gguf.metadata import Metadata, Settings
from logitpack.errors import InputError

_TRAINED = "original_max_position_embeddings"
_PARTIAL = ("phi3", "qwen35", "qwen35moe")  # These may rotate only a part of each head.


def read_rotary(metadata: Metadata, head_dim: int) -> Settings:
    settings: Settings = {"rope_theta": metadata.number("rope.freq_base", 1e4)}
    if metadata.architecture not in _PARTIAL:
        metadata.require("rope.dimension_count", head_dim)
    if (dims := metadata.size("rope.dimension_count", head_dim)) != head_dim:
        settings["partial_rotary_factor"] = dims / head_dim
    kind, factor = scaling_of(metadata)
    tensors, length = metadata.rotary_factors(), metadata.size("context_length")
    if always := tensors.get("rope_freqs.weight"):  # This is how Llama 3's scaling is stored.
        scaling = by_pair(metadata, always, factor)
    elif tensors:
        scaling = by_pair(metadata, tensors.get("rope_factors_short.weight", []), factor)
        scaling["long_factor"] = tensors.get("rope_factors_long.weight")
        scaling |= {"factor": length / trained_length(metadata), _TRAINED: trained_length(metadata)}
    elif kind == "yarn":
        return settings | {"rope_scaling": _yarn(metadata, factor or 1.0)}
    elif magnitude(metadata) != 1:
        scaling = by_pair(metadata, [1.0] * (dims // 2), factor)
    elif factor:
        return settings | {"rope_scaling": {"rope_type": "linear", "factor": factor}}
    else:
        return settings
    if kind == "yarn":
        raise scaled_twice(metadata)
    return settings | {_TRAINED: scaling[_TRAINED], "rope_scaling": scaling}


def scaling_of(metadata: Metadata) -> tuple[str, float | None]:
    """The type and the factor. Every type but "none" slows the rotation by the factor."""
    kind = metadata.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        metadata.refuse("rope.scaling.type", "it must be none, linear, yarn or longrope")
    has_new_key = metadata.get("rope.scaling.factor") is not None
    factor = metadata.optional_number("rope.scaling.factor" if has_new_key else "rope.scale_linear")
    if kind != "none":
        return kind, factor
    if factor not in (None, 1) and metadata.architecture in ("gemma2", "gpt-oss"):
        # llama.cpp would still scale the layers that have a window.
        metadata.refuse("rope.scaling.type", "it also gives a factor; remove one of the two")
    return kind, None


def magnitude(metadata: Metadata) -> float:
    """It multiplies the sines and cosines under every type of scaling, on top of YaRN's gain."""
    return metadata.number("rope.scaling.attn_factor", 1.0)


def trained_length(metadata: Metadata) -> int:
    given = metadata.optional_size("rope.scaling.original_context_length")
    return given or metadata.size("context_length")


def by_pair(metadata: Metadata, divisors: list[float], factor: float | None = None) -> Settings:
    """longrope is the one form that has a divisor for each pair, and a magnitude."""
    divisors = [each * (factor or 1.0) for each in divisors]
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": magnitude(metadata),
        _TRAINED: metadata.size("context_length"),
    }


def scaled_twice(metadata: Metadata) -> InputError:
    return InputError(
        f"{metadata.path} has both YaRN and a tensor of rotary factors, which logitpack cannot "
        "combine; convert the model again"
    )


def _yarn(metadata: Metadata, factor: float) -> Settings:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    scaling: Settings = {"rope_type": "yarn", "factor": factor}
    if metadata.optional_size("rope.scaling.original_context_length"):
        scaling[_TRAINED] = trained_length(metadata)
    # llama.cpp ignores these four keys. A key that has its usual value changes nothing, and is
    # kept in the config, since jobs have stored fingerprints that include it.
    for key, name, usual in [
        ("yarn_attn_factor", "attention_factor", gain(1)),
        ("yarn_beta_fast", "beta_fast", 32),
        ("yarn_beta_slow", "beta_slow", 1),
        ("yarn_truncate", "truncate", metadata.architecture != "gpt-oss"),
    ]:
        given = metadata.get(f"rope.scaling.{key}")
        if isinstance(given, int | float) and math.isclose(given, usual, rel_tol=1e-7):
            scaling[name] = given
    whole_gain = gain(1)
    if metadata.architecture == "mistral3":  # It alone reads the bounds and the multiplier.
        for name in ("beta_fast", "beta_slow"):
            if metadata.get(key := f"rope.scaling.yarn_{name}") is not None:
                scaling[name] = metadata.number(key, 0)
        if weight := metadata.optional_number("rope.scaling.yarn_log_multiplier"):
            scaling.pop("attention_factor", None)
            scaling |= {"mscale": 1.0, "mscale_all_dim": weight}
            whole_gain /= gain(weight)
    if magnitude(metadata) != 1:
        scaling["attention_factor"] = whole_gain * magnitude(metadata)
    return scaling
