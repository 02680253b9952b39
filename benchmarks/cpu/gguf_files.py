"""Writes a checkpoint as GGUF files, which llama.cpp and logitpack both read.

The files have no tokenizer, since the work is in token ids.
"""

import ctypes
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders.contender import peer_module
from benchmarks.cpu.llama_cpp import library
from logitpack.errors import Error, InputError
from logitpack.layers.architecture import Architecture

FLOATS = ("F32", "BF16", "F16")
FORMATS = (*FLOATS, "Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")

_log = logging.getLogger("benchmarks")
_ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
}
# GGUF's keys, with the attributes of a config that hold their values.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# llama.cpp's converter joins these matrices of DeltaNet, which saves it two products a layer.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def gguf_file(checkpoint: str, kind: str, folder: Path) -> Path:
    """The checkpoint in the format `kind`. A file that `folder` already has is used again."""
    path = folder / f"{Path(checkpoint).name}-{kind}.gguf"
    if not path.exists():
        _log.info("writing %s", path)
        unfinished = path.with_suffix(".part")
        if kind in FLOATS:
            _convert(checkpoint, kind, unfinished)
        else:
            _quantize(gguf_file(checkpoint, "F16", folder), kind, unfinished)
        unfinished.replace(path)
    return path


def step_bytes(path: Path, architecture: Architecture, sequences: int) -> int:
    """The bytes of the file that a decode step must read, if tokens choose experts at random."""
    sizes = {each.name: int(each.n_bytes) for each in peer_module("gguf").GGUFReader(path).tensors}
    head = sizes.pop("output.weight", sizes["token_embd.weight"])
    experts = sum(size for name, size in sizes.items() if "_exps." in name)
    others = sum(size for name, size in sizes.items() if not re.search("_exps|token_embd", name))
    if mixture := architecture.mixture:
        experts = round(experts * (1 - (1 - mixture.top_k / mixture.experts) ** sequences))
    return head + experts + others


def _quantize(source: Path, kind: str, path: Path) -> None:
    c = library()
    params = c.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind}"), torch.get_num_threads()
    if c.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise Error(f"llama.cpp could not quantise {source} to {kind}; leave that format out")


def _convert(checkpoint: str, kind: str, path: Path) -> None:
    gguf, transformers = peer_module("gguf"), peer_module("transformers")
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    rope_type = getattr(config, "rope_parameters", {}).get("rope_type")
    is_plain = rope_type in ("default", "llama3") and not getattr(config, "sliding_window", None)
    if config.model_type not in _ARCHITECTURES or not is_plain:
        raise InputError(
            f"the benchmark converts only {', '.join(_ARCHITECTURES)}, with transformers 5, no "
            "sliding window, and plain or Llama 3's rotary positions; give --model a GGUF file"
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in _metadata(model).items():
        writer.add_key_value(f"{architecture}.{key}", value, _type_of(value))
    writer.add_tokenizer_model("no_vocab")
    for name, values in _tensors(model, architecture).items():
        is_matrix = values.ndim > 1 and not re.search("ffn_gate_inp|ssm_conv1d", name)
        stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        dtype = torch.float16 if stored.name == "F16" else torch.float32
        raw = gguf.quantize(values.to(dtype).contiguous().numpy(), stored)
        writer.add_tensor(name, raw, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _type_of(value: Any) -> Any:
    """llama.cpp wants its sizes unsigned."""
    types = peer_module("gguf").GGUFValueType
    return types.UINT32 if isinstance(value, int) else types.get_type(value)


def _metadata(model: Any) -> dict[str, Any]:
    config, pairs = model.config, len(model.base_model.rotary_emb.inv_freq)
    keys = {key: getattr(config, name) for key, name in _KEYS.items() if hasattr(config, name)}
    keys["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
    keys["rope.dimension_count"] = 2 * pairs
    if config.model_type == "qwen3_5_text":
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = ["linear" in each for each in config.layer_types]
        # The pairs are dealt out to an image's three axes, and text turns them all alike.
        keys["rope.dimension_sections"] = [len(range(axis, pairs, 3)) for axis in range(3)] + [0]
    return keys


def _tensors(model: Any, architecture: str) -> dict[str, Tensor]:
    """The weights, under GGUF's names and as llama.cpp arranges them."""
    gguf, config = peer_module("gguf"), model.config
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {names.get_name(own, (".weight", ".bias")): each for own, each in _weights(model)}
    for name, values in tensors.items():
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            tensors[name] = halves.transpose(1, 2).flatten(0, 2)  # It rotates neighbouring entries.
        elif architecture == "qwen35":
            tensors[name] = _of_hybrid(name, values, config)
    for layer in range(config.num_hidden_layers):
        for whole, parts in _JOINED.items():
            if f"blk.{layer}.{parts[0]}.weight" in tensors:
                rows = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                tensors[f"blk.{layer}.{whole}.weight"] = torch.cat(rows)
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = model.base_model.rotary_emb.inv_freq
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = plain / scaled
    return tensors


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights, under the names that the gguf package knows."""
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", weight
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), weight


def _of_hybrid(name: str, values: Tensor, config: Any) -> Tensor:
    """One of Qwen3.5's tensors, as llama.cpp wants it."""
    key_heads = config.linear_num_key_heads

    def in_turn(rows: Tensor) -> Tensor:
        """GGUF deals the value heads out to the key heads, where a checkpoint groups them."""
        sizes = key_heads, config.linear_num_value_heads // key_heads, -1
        return torch.unflatten(rows, 0, sizes).transpose(0, 1).flatten(0, 2)

    module = re.sub(r"blk\.\d+\.", "", name).split(".")[0]
    if module.endswith("norm"):  # The checkpoint subtracts one from all but DeltaNet's own.
        return values if module == "ssm_norm" else values.float() + 1
    if module in ("attn_qkv", "ssm_conv1d"):
        keys, rest = values.squeeze(1).tensor_split([2 * key_heads * config.linear_key_head_dim])
        return torch.cat([keys, in_turn(rest)])
    if module == "ssm_out":
        return in_turn(values.T).T
    if module == "ssm_a":
        return in_turn(-values.float().exp())
    return in_turn(values) if module.startswith(("ssm_", "attn_gate")) else values
