"""Checkpoints whose config.json has a `quantization_config`, with one file for each method.

A matrix is stored as several tensors. Each method's file turns those into one `QuantizedMatrix`
under the name that the matrix had before it was quantised.
"""

from collections.abc import Callable, Mapping
from typing import Any

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized import methods
from logitpack.checkpoints.quantized.parts import Decoders, Parts, inconsistent
from logitpack.families import text_settings
from logitpack.families.config import Config

_METHODS: dict[str, Callable[[Config], Decoders]] = {
    "awq": methods.awq_decoders,
    "bitsandbytes": methods.bitsandbytes_decoders,
    "compressed-tensors": methods.compressed_tensors_decoders,
    "fbgemm_fp8": methods.fp8_decoders,
    "fp8": methods.fp8_decoders,
    "gptq": methods.gptq_decoders,
    "mxfp4": methods.mxfp4_decoders,
}
# These serve to round activations and the KV cache, which we leave unrounded.
_ACTIVATION_SCALES = (
    "activation_scale",
    "input_scale_ub",
    ".kv_scale",
    *(
        f".{what}_{kind}"
        for what in ("input", "output", "q", "k", "v")
        for kind in ("scale", "global_scale", "zero_point")
    ),
)


def decoders_for(config: Mapping[str, Any]) -> Decoders:
    """Empty for a checkpoint that is not quantised. A method that we lack is refused."""
    outer = Config(text_settings(config))
    if outer.get("quantization"):
        outer.refuse("quantization", "MLX's format is not supported; use the GGUF or the original")
    key = "compression_config" if outer.get("compression_config") else "quantization_config"
    if not (settings := outer.section(key)):
        return {}
    own = Config(settings, within=f"{key}.")
    if "load_in_8bit" in settings:  # The earliest of these configs name no method.
        own.assume(quant_method="bitsandbytes")
    return own.choice("quant_method", _METHODS, "")(own)


def decoded(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
    """The tensors that `tensors` stand for. Matrices that were left in floats pass through."""
    if not (decoders := decoders_for(config)):
        return dict(tensors)
    rest = {name: each for name, each in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    matrices: dict[str, Stored] = {}
    for name in list(rest):
        if ending := next(filter(name.endswith, decoders), None):
            parts = Parts(name.removesuffix(ending), rest)
            matrices |= decoders[ending](parts, ending)
    if repeated := matrices.keys() & rest.keys():
        raise inconsistent(f"{min(repeated)} is stored both quantised and plain")
    return rest | matrices
