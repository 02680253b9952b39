"""`NeuronConfig` and the keywords of `from_pretrained`, as options of `logitpack.load`."""

import enum
import logging
from typing import Any

from logitpack.arguments import flag, integer, one_of
from logitpack.backends.choice import choose
from logitpack.backends.hardware import BACKENDS
from logitpack.errors import InputError
from logitpack.integrations.transformers_arguments import (
    IGNORED_KEYWORDS,
    lacking,
    load_keywords,
    refuse,
)

# These choose how transformers-neuronx lays out its graphs. No result depends on them.
_TUNING = {
    "all_reduce_dtype",
    "attention_layout",
    "attn_output_transposed",
    "bf16_rms_norm",
    "cache_layout",
    "collectives_layout",
    "compilation_worker_count",
    "duplicate_q_weight_sos",
    "fuse_mlp",
    "fuse_qkv",
    "fused_rmsnorm_mlp",
    "fused_rmsnorm_qkv",
    "group_query_attention",
    "mlp_in_weight_tiling_permute_order",
    "mlp_out_weight_tiling_permute_order",
    "mlp_out_weight_transpose",
    "on_device_embedding",
    "qkv_tiling",
    "sequence_parallel_norm",
    "sequence_parallel_norm_threshold",
    "shard_over_sequence",
    "weight_tiling",
}
_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
# These choose which graphs transformers-neuronx builds, or which files it reads.
_IGNORED = IGNORED_KEYWORDS | {
    "init_n_active_tokens",
    "prompt_batch_size",
    "reorder_cache",
    "safe_serialization",
    "tag",
}
_DEFAULT_POSITIONS = 2048
_LARGEST_BATCHED_PACK = 2048  # The cost of attention grows with the square of a pack's size.
_log = logging.getLogger("logitpack")


class Layout(enum.StrEnum):
    """The values of the layout options of `NeuronConfig`, which are ignored."""

    HSB = "HSB"
    BSH = "BSH"
    SBH = "SBH"


class GQA(enum.StrEnum):
    """The values of the `group_query_attention` option of `NeuronConfig`, which is ignored."""

    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    REPLICATED_HEADS = "replicated-heads"
    ALL_GATHER_HEADS = "all-gather-heads"


class ContinuousBatchingConfig:
    """With this, `start_ids` names each row's sequence, and padding is on the right."""

    def __init__(
        self,
        *,
        batch_size_for_shared_caches: int | None = None,
        max_num_seqs: int | None = None,
        max_model_len: int | None = None,
        **others: Any,
    ) -> None:
        refuse(others)
        count = max_num_seqs or batch_size_for_shared_caches
        self.max_num_seqs = integer("batch_size_for_shared_caches", count, 1)
        self.batch_size_for_shared_caches = self.max_num_seqs
        self.max_model_len = max_model_len


class QuantizationConfig:
    """Keeps the weights in int8. They are widened to the type that `amp` names."""

    def __init__(
        self,
        quant_dtype: str = "s8",
        dequant_dtype: str = "f16",
        quantize_method: str = "vector_dynamic",
        quantize_attn: bool = True,
        no_quantize_list: list[str] | None = None,
    ) -> None:
        self.quant_dtype = one_of("quant_dtype", quant_dtype, ["s8"])
        self.dequant_dtype = one_of("dequant_dtype", dequant_dtype, ["f32", "bf16", "f16"])
        self.quantize_method = one_of("quantize_method", quantize_method, ["vector_dynamic"])
        self.quantize_attn = quantize_attn
        some = {
            "quantize_attn=False": not quantize_attn,
            "no_quantize_list": bool(no_quantize_list),
        }
        refuse(some, "leave it out, and every projection is rounded")


class NeuronConfig:
    """The `neuron_config` of `from_pretrained`.

    - `output_all_logits` makes a call return the logits of every position, not only of the last.
    - `padding_side` is `"left"` or `"right"`. It is always right with `continuous_batching`.
    - `cast_logits_dtype` is `"float32"`, `"float16"` or `"bfloat16"`.
    - `quant=QuantizationConfig()` keeps the weights in int8.

    Options that only tune graphs are ignored, such as `on_device_embedding` and those for layouts,
    fusion and tiling. Any other is refused, such as `sparse_attn`, `on_device_generation` or
    `log_softmax_scores`.
    """

    def __init__(
        self,
        *,
        output_all_logits: bool = False,
        padding_side: str = "left",
        cast_logits_dtype: str = "float32",
        continuous_batching: ContinuousBatchingConfig | None = None,
        has_pre_attention_norm: bool = True,
        quant: QuantizationConfig | None = None,
        **others: Any,
    ) -> None:
        if not has_pre_attention_norm:
            raise lacking("NeuronConfig(has_pre_attention_norm=False)")
        if not isinstance(continuous_batching or None, ContinuousBatchingConfig | None):
            raise InputError("continuous_batching must be a ContinuousBatchingConfig")
        if not isinstance(quant or None, QuantizationConfig | None):
            raise InputError("quant must be a QuantizationConfig")
        for older_name in ("lhs_aligned", "use_2d_cache_ids"):
            if others.pop(older_name, False):
                padding_side = "right"
        refuse({f"NeuronConfig({k}=)": value for k, value in others.items() if k not in _TUNING})
        vars(self).update(others)
        self.output_all_logits = flag("output_all_logits", output_all_logits)
        side = one_of("padding_side", padding_side, ["left", "right"])
        self.padding_side = "right" if continuous_batching else side
        dtypes = ["float32", "float16", "bfloat16"]
        self.cast_logits_dtype = one_of("cast_logits_dtype", cast_logits_dtype, dtypes)
        self.continuous_batching, self.quant = continuous_batching, quant

    @property
    def use_2d_cache_ids(self) -> bool:
        return self.padding_side == "right"


class _Lacking:
    """Scripts often import these classes without using them."""

    remedy = "leave it out"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise lacking(type(self).__name__, self.remedy)


class GenerationConfig(_Lacking):
    """It can be imported, but not created, because `on_device_generation` is not supported."""

    remedy = "in place of on_device_generation, pass the options to sample or generate"


class SparseAttnConfig(_Lacking):
    """It can be imported, but not created, because sparse attention is not supported."""


def load_options(
    config: Any,
    *,
    amp: str | None = "f32",
    n_positions: int | list[int] | None = None,
    batch_size: int | list[int] = 1,
    context_length_estimate: int | list[int] | None = None,
    unroll: int | None = None,
    context_unroll: int | None = None,
    prefixed_length: int | None = 0,
    **others: Any,
) -> dict[str, Any]:
    """The keywords of `from_pretrained` as those of `load`. Its own override the others."""
    refuse({"prefixed_length": prefixed_length or None}, "put the prefix in input_ids")
    limit = getattr(config, "max_position_embeddings", _DEFAULT_POSITIONS)
    positions = min(limit, _DEFAULT_POSITIONS) if n_positions is None else n_positions
    rows = max(sizes("batch_size", batch_size))
    given = context_length_estimate
    estimates = sizes("context_length_estimate", given) if given else []
    buckets = [max(length, min(rows * length, _LARGEST_BATCHED_PACK)) for length in estimates]
    unrolls = {"unroll": unroll, "context_unroll": context_unroll}
    layers = [integer(name, count, 1) for name, count in unrolls.items() if count is not None]
    return {
        "dtype": _DTYPES[one_of("amp", amp or "f32", list(_DTYPES))],
        "max_length": max(sizes("n_positions", positions)),
        "buckets": buckets or None,
        "layers_per_graph": min(layers, default=None),
        "dp_degree": 1,  # transformers-neuronx leaves the other cores to other processes.
    } | load_keywords({name: value for name, value in others.items() if name not in _IGNORED})


def with_backend(options: dict[str, Any]) -> dict[str, Any]:
    """Settle the back end, so that a script for many cores also runs where there are none."""
    backend, _ = choose(options.get("backend", "auto"), options.get("device"))
    if not BACKENDS[backend].compiles and options.get("tp_degree", "auto") not in ("auto", 1):
        integer("tp_degree", options["tp_degree"], 1)
        _log.warning("running on the torch back end, where tp_degree does not apply")
        options = options | {"tp_degree": 1}
    return options | {"backend": backend}


def sizes(name: str, given: Any) -> list[int]:
    """An option that takes one size or a list of them."""
    is_list = isinstance(given, list | tuple) and given
    return [integer(name, each, 1) for each in (given if is_list else [given])]
