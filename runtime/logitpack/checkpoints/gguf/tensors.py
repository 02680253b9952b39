"""A GGUF file's tensors, under transformers' names and with llama.cpp's conversions undone."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import torch
from torch import Tensor

from logitpack.checkpoints.files import LazyTensor
from logitpack.checkpoints.gguf.file import ROTARY_TENSORS, Contents, Entry
from logitpack.errors import InputError
from logitpack.families import Family
from logitpack.families.config import MAX_EXPERTS
from logitpack.layers.architecture import Architecture, DeltaNet
from logitpack.layers.quantization import QuantizedMatrix, Values, dense, select_rows

_QKV = ("attn_q", "attn_k", "attn_v")
# Patterns for the modules that have each kind of bias.
BIASES = {
    "qkv": r"blk\.\d+\.attn_(?:q|k|v|qkv)",
    "output": r"blk\.\d+\.attn_output",
    "feed_forward": r"blk\.\d+\.ffn_(?:gate|up|down)",
    "head": "output",
}
_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<tensor>.*)", re.DOTALL)
# Our modules, by GGUF's names. A fused matrix goes by any one of our modules that it holds.
_MODULES = {
    "token_embd": "embedding.tokens",
    "position_embd": "embedding.positions",
    "output_norm": "decoder.final.norm",
    "output": "head",
    "attn_norm": "attention_norms.input",
    "attn_q": "attention.query",
    "attn_k": "attention.key",
    "attn_v": "attention.value",
    "attn_qkv": "attention.query",
    "attn_q_norm": "attention.query_norm",
    "attn_k_norm": "attention.key_norm",
    "attn_output": "attention.output",
    "post_attention_norm": "attention_norms.output",
    "ffn_norm": "feed_forward_norms.input",
    "ffn_gate": "feed_forward.gate",
    "ffn_up": "feed_forward.up",
    "ffn_down": "feed_forward.down",
    "post_ffw_norm": "feed_forward_norms.output",
    "ffn_gate_inp": "mixture.router",
    "ffn_gate_exps": "mixture.experts.gate",
    "ffn_up_exps": "mixture.experts.up",
    "ffn_down_exps": "mixture.experts.down",
    "ffn_gate_up_exps": "mixture.experts.gate",
    # Qwen3.5
    "attn_gate": "attention.gate",
    "ssm_alpha": "attention.time_step",
    "ssm_beta": "attention.strength",
    "ssm_conv1d": "attention.convolution",
    "ssm_norm": "attention.norm",
    "ssm_out": "attention.output",
    "ffn_gate_inp_shexp": "mixture.shared_gate",
    "ffn_gate_shexp": "feed_forward.gate",
    "ffn_up_shexp": "feed_forward.up",
    "ffn_down_shexp": "feed_forward.down",
    # Gemma 4
    "per_layer_token_embd": "layer_embedding.tokens",
    "per_layer_model_proj": "layer_embedding.projection",
    "per_layer_proj_norm": "layer_embedding.norm",
    "inp_gate": "layer_input.gate",
    "proj": "layer_input.output",
    "post_norm": "layer_input.norm",
    "pre_ffw_norm_2": "mixture.input_norm",
    "post_ffw_norm_1": "mixture.shared_norm",
    "post_ffw_norm_2": "mixture.output_norm",
}
# Our names for the tensors that are neither a weight nor a bias.
_TENSORS = {
    "attn_sinks.weight": "attention.sinks",
    "ffn_down_exps.scale": "mixture.scales.per_expert_scale",
    "ffn_gate_inp.scale": "mixture.scales.scale",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_a": "attention.A_log",
    "ssm_dt.bias": "attention.dt_bias",
}
# In these, the two halves of each query and key head are interleaved, as llama.cpp rotates pairs.
_INTERLEAVED = ("granite", "llama", "mistral3", "smollm3")


def read_tensors(contents: Contents, family: Family) -> dict[str, LazyTensor]:
    architecture, sizes = contents.architecture, family.architecture
    tensors: dict[str, LazyTensor] = {}
    given, stacked = _in_usual_layout(contents, sizes)
    for name, stored in given.items():
        module, _, kind = _our_name(name, family).rpartition(".")
        source = family.sources.get(module) and family.source(module)
        if not source or (source.fused and name not in stacked):
            raise InputError(
                f"{contents.files[0].path} has the tensor {name}, for which logitpack's "
                f"{architecture} has no place; convert the model again, or use its original "
                "checkpoint"
            )
        theirs, part = f"{source.module}.{kind}", module.split(".", 3)[-1]
        if source.fused:
            stacks = [theirs]
            if "gate_up" in name:
                stacks.append(f"{family.source(module.replace('.gate', '.up')).module}.{kind}")
            tensors |= _experts(stacked[name], stacks)
            continue
        if part in ("attention.query", "attention.key") and architecture in _INTERLEAVED:
            stored = _changed(stored, partial(_in_halves, head_dim=sizes.head_dim))
        elif source.offset:  # GGUF stores a norm's whole weight, where some families subtract one.
            stored = _changed(stored, partial(_minus, offset=source.offset))
        elif part == "mixture.shared_gate":
            stored = _reshaped(stored, (1, stored.shape[-1]))
        elif sizes.delta_net and ".linear_attn." in theirs:
            stored = _delta_net(stored, f"{part}.{kind}".split(".")[1], sizes.delta_net)
        tensors[theirs] = stored
    return tensors


def _in_usual_layout(
    contents: Contents, sizes: Architecture
) -> tuple[dict[str, LazyTensor], dict[str, list[Entry]]]:
    """llama.cpp accepts the same weights in several layouts, and this reduces them to one.

    It returns all the tensors under GGUF's names, and the experts of those that are stacks.
    """
    architecture = contents.architecture
    entries = _used(contents, len(sizes.layers))
    stacked = {}
    scales = _take_scales(entries, sizes)
    for name, entry in entries.items():
        if "_exps." in name and len(entry.shape) > 1:
            if entry.shape[0] > MAX_EXPERTS:
                raise _misshapen(name, entry, f"at most {MAX_EXPERTS:,} experts")
            experts = entry.pieces(entry.shape[1:])
            pairs = zip(experts, scales.get(name, [1.0] * len(experts)), strict=False)
            stacked[name] = [replace(expert, scale=scale) for expert, scale in pairs]
        elif name in scales:
            entries[name] = replace(entry, scale=scales[name][0])
    entries = _unmerged(entries, sizes)
    given = {
        name: LazyTensor(each.shape, each.read, outputs_first=True)
        for name, each in entries.items()
    }
    if architecture != "gpt2":  # llama.cpp needs all of its biases.
        given = _with_defaults(given, sizes)
    if architecture in ("gpt2", "phi3"):
        given = _with_fused_qkv(given, entries, len(sizes.layers))
    return given, stacked


def _used(contents: Contents, depth: int) -> dict[str, Entry]:
    """The tensors that hold weights. `input_scale` rounds activations, which we leave unrounded."""
    drafts = contents.metadata.get(f"{contents.architecture}.nextn_predict_layers") or 0
    unused = (*ROTARY_TENSORS, *(f"blk.{depth + index}." for index in range(drafts)))
    if contents.architecture == "qwen3":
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


def _with_defaults(given: dict[str, LazyTensor], sizes: Architecture) -> dict[str, LazyTensor]:
    """In llama.cpp, any bias and any layer's scale may be absent. Ours come in whole kinds."""
    defaults = {}
    if sizes.biases:
        biased = re.compile(rf"({'|'.join(BIASES[kind] for kind in sizes.biases)})\.weight")
        for name, stored in given.items():
            # In DeltaNet's layers, attn_qkv is still whole, and it has no bias.
            if biased.fullmatch(name) and "attn_qkv" not in name:
                zeros = torch.zeros(stored.shape[0], device="cpu")
                defaults[name.removesuffix("weight") + "bias"] = LazyTensor.of(zeros)
    if sizes.layer_scalars:
        one = LazyTensor.of(torch.ones(1, device="cpu"))
        defaults |= {f"blk.{i}.layer_output_scale.weight": one for i in range(len(sizes.layers))}
    return defaults | given


def _with_fused_qkv(
    given: dict[str, LazyTensor], entries: dict[str, Entry], depth: int
) -> dict[str, LazyTensor]:
    """For the families whose checkpoints keep the three projections as one."""
    given = dict(given)
    for index, kind in product(range(depth), ("weight", "bias")):
        names = [f"blk.{index}.{part}.{kind}" for part in _QKV]
        parts = [given[name] for name in names if name in given]
        if len(parts) < len(names) or len({part.shape[1:] for part in parts}) > 1:
            continue  # What is there is refused for its shape.
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        read = partial(_joined, parts, [entries[n] for n in names if n in entries], shape)
        given[f"blk.{index}.attn_qkv.{kind}"] = LazyTensor(shape, read, outputs_first=True)
        for name in names:
            del given[name]
    return given


def _joined(parts: list[LazyTensor], entries: list[Entry], shape: tuple[int, ...]) -> Values:
    """The rows stay small if all of them are stored in one form."""
    if len(entries) == len(parts) and len({(each.kind, each.scale) for each in entries}) == 1:
        return replace(entries[0], shape=shape).decode(torch.cat([e.raw() for e in entries]))
    return torch.cat([dense(part.read(), torch.float32) for part in parts])


def _our_name(name: str, family: Family) -> str:
    match = _NAME.fullmatch(name)
    assert match
    block = f"decoder.blocks.{match['block']}." if match["block"] else ""
    if match["tensor"] in _TENSORS:
        return block + _TENSORS[match["tensor"]]
    module, _, kind = match["tensor"].rpartition(".")
    if module == "attn_qkv" and f"{block}attention.query_key_value" in family.sources:
        return f"{block}attention.query_key_value.{kind}"
    if module == "post_attention_norm" and family.architecture.norm_at == "input":
        module = "ffn_norm"
    return f"{block}{_MODULES.get(module)}.{kind}"


def _experts(experts: list[Entry], stacks: list[str]) -> dict[str, LazyTensor]:
    """Each of `stacks` has {} for an expert's number. They share each expert's rows equally."""
    tensors = {}
    for number, expert in enumerate(experts):
        pieces = expert.pieces((ceil(expert.shape[0] / len(stacks)), *expert.shape[1:]))
        for stack, piece in zip(stacks, pieces, strict=False):
            tensors[stack.format(number)] = LazyTensor(piece.shape, piece.read, outputs_first=True)
    return tensors


def _changed(stored: LazyTensor, change: Callable[[Values], Values]) -> LazyTensor:
    return replace(stored, read=lambda: change(stored.read()))


def _reshaped(stored: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """GGUF leaves out the axes that have one entry."""
    if prod(shape) != prod(stored.shape):
        return stored  # It is refused for its shape.
    return LazyTensor(shape, lambda: dense(stored.read()).view(shape))


def _in_halves(values: Values, head_dim: int) -> Values:
    rows = torch.arange(values.shape[0], device="cpu").view(-1, head_dim // 2, 2)
    return select_rows(values, rows.mT.flatten())


def _minus(values: Values, offset: float) -> Values:
    return dense(values, torch.float32) - offset


def _delta_net(stored: LazyTensor, part: str, sizes: DeltaNet) -> LazyTensor:
    """GGUF deals the value heads out to the key heads in turn, where a checkpoint groups them."""
    heads = torch.arange(sizes.value_heads, device="cpu").view(-1, sizes.key_heads).T.flatten()

    def grouped(count: int, each: int) -> Tensor:
        """An order for `count` entries, of which the last belong to the heads, `each` to one."""
        entries = torch.arange(count, device="cpu")
        before, values = entries.tensor_split([count - len(heads) * each])
        return torch.cat([before, values.view(-1, each)[heads].flatten()])

    def by_rows(values: Values) -> Values:
        each = 1 if part in ("A_log", "dt_bias", "strength", "time_step") else sizes.value_dim
        return select_rows(values, grouped(values.shape[0], each))

    def by_columns(values: Values) -> Values:
        columns = grouped(values.shape[1], sizes.value_dim)
        if not isinstance(values, QuantizedMatrix) or sizes.value_dim % values.group_size:
            return dense(values)[:, columns]
        groups = columns[:: values.group_size] // values.group_size
        offsets = None if values.offsets is None else values.offsets[:, groups]
        codes, scales = values.codes[:, columns], values.scales[:, groups]
        return replace(values, codes=codes, scales=scales, offsets=offsets)

    if part == "norm":  # All the heads share it.
        return stored
    if part == "A_log":  # It is stored as the rate of decay, -exp(A_log).
        stored = _changed(stored, lambda values: dense(values, torch.float32).neg().log())
    elif part == "convolution":
        stored = _reshaped(stored, (stored.shape[0], 1, sizes.taps))
    return _changed(stored, by_columns if part == "output" else by_rows)
