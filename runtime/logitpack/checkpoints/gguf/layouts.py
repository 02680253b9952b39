"""llama.cpp accepts the same weights in several layouts. This file reduces them to one."""

import re
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

import torch

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.gguf.file import Contents, Entry
from logitpack.checkpoints.gguf.metadata import ROTARY_TENSORS
from logitpack.errors import InputError
from logitpack.families import limits
from logitpack.layers.architecture import Architecture
from logitpack.layers.quantization import Values, dense

_QKV = ("attn_q", "attn_k", "attn_v")
# Patterns for the modules that have each kind of bias.
BIASES = {
    "qkv": r"blk\.\d+\.attn_(?:q|k|v|qkv)",
    "output": r"blk\.\d+\.attn_output",
    "feed_forward": r"blk\.\d+\.ffn_(?:gate|up|down)",
    "head": "output",
}


def in_usual_layout(
    contents: Contents, sizes: Architecture
) -> tuple[dict[str, Stored], dict[str, list[Entry]]]:
    """All the tensors under GGUF's names, and the experts of those that are stacks of them."""
    architecture = contents.metadata["general.architecture"]
    entries, stacked = _used(contents, len(sizes.layers)), {}
    scales = _take_scales(entries, sizes)
    for name, entry in entries.items():
        if "_exps." in name and len(entry.shape) > 1:
            if entry.shape[0] > limits.EXPERTS:
                raise _misshapen(name, entry, f"at most {limits.EXPERTS:,} experts")
            experts = entry.pieces(entry.shape[1:])
            pairs = zip(experts, scales.get(name, [1.0] * len(experts)), strict=False)
            stacked[name] = [replace(expert, scale=scale) for expert, scale in pairs]
        elif name in scales:
            entries[name] = replace(entry, scale=scales[name][0])
    entries = _unmerged(entries, sizes)
    given = {name: Stored(each.shape, each.read, True) for name, each in entries.items()}
    if architecture != "gpt2":  # llama.cpp needs all of its biases.
        given = _with_defaults(given, sizes)
    if architecture in ("gpt2", "phi3"):
        given = _with_fused_qkv(given, entries, len(sizes.layers))
    return given, stacked


def _used(contents: Contents, depth: int) -> dict[str, Entry]:
    """`input_scale` serves to round activations, which we leave unrounded."""
    architecture = contents.metadata["general.architecture"]
    drafts = contents.metadata.get(f"{architecture}.nextn_predict_layers") or 0
    unused = (*ROTARY_TENSORS, *(f"blk.{depth + index}." for index in range(drafts)))
    if architecture == "qwen3":
        unused += ("cls.output.",)  # These are a reranker's rows of the head, for rank pooling.
    return {
        name: entry
        for name, entry in contents.entries.items()
        if not name.startswith(unused) and not name.endswith(".input_scale")
    }


def _take_scales(entries: dict[str, Entry], sizes: Architecture) -> dict[str, list[float]]:
    """A matrix may have a `scale`, as in NVFP4, and a stack of experts one for each expert."""
    # Gemma 4 has weights of its own under these two names.
    is_gemma4 = sizes.mixture and sizes.mixture.shared == "normed"
    own = ("ffn_down_exps.scale", "ffn_gate_inp.scale") if is_gemma4 else ()
    scales = {}
    for name in [name for name in entries if name.endswith(".scale") and not name.endswith(own)]:
        weight = name.removesuffix("scale") + "weight"
        if (matrix := entries.get(weight)) is None or len(matrix.shape) < 2:
            continue  # It is refused for its name.
        count = prod(matrix.shape[:-2])
        if prod(entries[name].shape) != count:
            raise _misshapen(name, matrix, f"the shape [{count}]")
        scales[weight] = dense(entries.pop(name).read()).flatten().tolist()
    return scales


def _unmerged(entries: dict[str, Entry], sizes: Architecture) -> dict[str, Entry]:
    """Each matrix or bias that holds several projections is cut into them, without reading it."""
    merged: dict[str, dict[str, int]] = {}
    for index in range(len(sizes.layers)):
        for whole, parts in _merged_rows(sizes, index).items():
            for kind in ("weight", "bias"):
                named = {f"blk.{index}.{part}.{kind}": rows for part, rows in parts.items()}
                merged[f"blk.{index}.{whole}.{kind}"] = named
    unmerged = {name: entry for name, entry in entries.items() if name not in merged}
    for name in entries.keys() & merged.keys():
        rest, total = entries[name], sum(merged[name].values())
        if rest.shape[0] != total:
            raise _misshapen(name, rest, f"{total} rows")
        for part, rows in merged[name].items():
            if part in unmerged:
                raise InputError(f"{rest.file.path} has both {name} and {part}; convert it again")
            unmerged[part], rest = rest.cut(rows)
    return unmerged


def _merged_rows(sizes: Architecture, index: int) -> dict[str, dict[str, int]]:
    """For each merged matrix that a layer may have, the rows of its parts, in order."""
    if sizes.layers[index].linear and (delta_net := sizes.delta_net):
        keys, heads = delta_net.key_heads * delta_net.key_dim, delta_net.value_heads
        values = heads * delta_net.value_dim
        return {
            "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }
    own = sizes.of_layer(index)
    queries = own.heads * own.head_dim * (2 if own.attention_gate else 1)
    keys = own.kv_heads * own.head_dim
    return {"attn_qkv": dict(zip(_QKV, (queries, keys, keys), strict=True))}


def _misshapen(name: str, entry: Entry, expected: str) -> InputError:
    return InputError(f"{name} of {entry.file.path} must have {expected}; convert the model again")


def _with_defaults(given: dict[str, Stored], sizes: Architecture) -> dict[str, Stored]:
    """In llama.cpp, any bias and any layer's scale may be absent. Ours come in whole kinds."""
    defaults = {}
    if sizes.biases:
        biased = re.compile(rf"({'|'.join(BIASES[kind] for kind in sizes.biases)})\.weight")
        for name, stored in given.items():
            # In DeltaNet's layers, attn_qkv is still whole, and it has no bias.
            if biased.fullmatch(name) and "attn_qkv" not in name:
                zeros = torch.zeros(stored.shape[0], device="cpu")
                defaults[name.removesuffix("weight") + "bias"] = Stored.of(zeros)
    if sizes.layer_scalars:
        one = Stored.of(torch.ones(1, device="cpu"))
        defaults |= {f"blk.{i}.layer_output_scale.weight": one for i in range(len(sizes.layers))}
    return defaults | given


def _with_fused_qkv(
    given: dict[str, Stored], entries: dict[str, Entry], depth: int
) -> dict[str, Stored]:
    """For the families whose checkpoints keep the three projections as one."""
    given = dict(given)
    for index, kind in product(range(depth), ("weight", "bias")):
        names = [f"blk.{index}.{part}.{kind}" for part in _QKV]
        parts = [given[name] for name in names if name in given]
        if len(parts) < len(names) or len({part.shape[1:] for part in parts}) > 1:
            continue  # What is there is refused for its shape.
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        read = partial(_joined, parts, [entries[n] for n in names if n in entries], shape)
        given[f"blk.{index}.attn_qkv.{kind}"] = Stored(shape, read, outputs_first=True)
        for name in names:
            del given[name]
    return given


def _joined(parts: list[Stored], entries: list[Entry], shape: tuple[int, ...]) -> Values:
    """The rows stay small if all of them are stored in one form."""
    if len(entries) == len(parts) and len({(each.kind, each.scale) for each in entries}) == 1:
        return replace(entries[0], shape=shape).decode(torch.cat([e.raw() for e in entries]))
    return torch.cat([dense(part.read(), torch.float32) for part in parts])
