"""A GGUF file's tensors, under transformers' names and with llama.cpp's conversions undone."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil, prod

import torch
from torch import Tensor

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.gguf.file import Contents, Entry
from logitpack.checkpoints.gguf.layouts import in_usual_layout
from logitpack.errors import InputError
from logitpack.families import Family
from logitpack.layers.architecture import DeltaNet
from logitpack.layers.quantization import QuantizedMatrix, Values, dense, select_rows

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


def read_tensors(contents: Contents, family: Family) -> dict[str, Stored]:
    architecture, sizes = contents.metadata["general.architecture"], family.architecture
    tensors: dict[str, Stored] = {}
    given, stacked = in_usual_layout(contents, sizes)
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
            stored = _changed(stored, partial(_less, offset=source.offset))
        elif part == "mixture.shared_gate":
            stored = _reshaped(stored, (1, stored.shape[-1]))
        elif sizes.delta_net and ".linear_attn." in theirs:
            stored = _delta_net(stored, f"{part}.{kind}".split(".")[1], sizes.delta_net)
        tensors[theirs] = stored
    return tensors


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


def _experts(experts: list[Entry], stacks: list[str]) -> dict[str, Stored]:
    """Each of `stacks` has {} for an expert's number. They share each expert's rows equally."""
    tensors = {}
    for number, expert in enumerate(experts):
        pieces = expert.pieces((ceil(expert.shape[0] / len(stacks)), *expert.shape[1:]))
        for stack, piece in zip(stacks, pieces, strict=False):
            tensors[stack.format(number)] = Stored(piece.shape, piece.read, True)
    return tensors


def _changed(stored: Stored, change: Callable[[Values], Values]) -> Stored:
    return replace(stored, read=lambda: change(stored.read()))


def _reshaped(stored: Stored, shape: tuple[int, ...]) -> Stored:
    """GGUF leaves out the axes that have one entry."""
    if prod(shape) != prod(stored.shape):
        return stored  # It is refused for its shape.
    return Stored(shape, lambda: dense(stored.read()).view(shape))


def _in_halves(values: Values, head_dim: int) -> Values:
    rows = torch.arange(values.shape[0], device="cpu").view(-1, head_dim // 2, 2)
    return select_rows(values, rows.mT.flatten())


def _less(values: Values, offset: float) -> Values:
    return dense(values, torch.float32) - offset


def _delta_net(stored: Stored, part: str, sizes: DeltaNet) -> Stored:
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

    if part == "A_log":  # It is stored as the rate of decay, -exp(A_log).
        stored = _changed(stored, lambda values: dense(values, torch.float32).neg().log())
    elif part == "convolution":
        stored = _reshaped(stored, (stored.shape[0], 1, sizes.taps))
    return (
        stored if part == "norm" else _changed(stored, by_columns if part == "output" else by_rows)
    )
