"""The keywords of transformers-neuronx's `from_pretrained`, as those of `logitpack.load`."""

import logging
from typing import Any

from logitpack.arguments import integer, one_of
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.choice import choose
from logitpack.integrations._adapting import HARMLESS, load_keywords, refuse

_log = logging.getLogger("logitpack")
_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
# These choose which graphs transformers-neuronx builds, or which files it reads.
_IGNORED = HARMLESS | {
    "init_n_active_tokens",
    "prompt_batch_size",
    "reorder_cache",
    "safe_serialization",
    "tag",
}
_DEFAULT_POSITIONS = 2048
_LARGEST_BATCHED_PACK = 2048  # attention over a pack grows with its square


def translated(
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
    """`others` may hold `load`'s own keywords, which override the translated ones."""
    refuse({"prefixed_length": prefixed_length or None}, "put the prefix in input_ids")
    limit = getattr(config, "max_position_embeddings", _DEFAULT_POSITIONS)
    positions = min(limit, _DEFAULT_POSITIONS) if n_positions is None else n_positions
    rows = max(sizes("batch_size", batch_size))
    estimates = sizes("context_length_estimate", context_length_estimate or [], may_be_empty=True)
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


def placed(options: dict[str, Any]) -> dict[str, Any]:
    """With the back end settled, so that a script for many cores also runs where there are none."""
    backend, _ = choose(options.get("backend", "auto"), options.get("device"))
    if not BACKENDS[backend].compiles and options.get("tp_degree", "auto") not in ("auto", 1):
        integer("tp_degree", options["tp_degree"], 1)
        _log.warning("running on the torch back end, where tp_degree does not apply")
        options = options | {"tp_degree": 1}
    return options | {"backend": backend}


def sizes(name: str, given: Any, may_be_empty: bool = False) -> list[int]:
    is_list = isinstance(given, list | tuple) and (given or may_be_empty)
    return [integer(name, each, 1) for each in (given if is_list else [given])]
