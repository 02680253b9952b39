"""A GGUF file's tensors, under transformers' names and with llama.cpp's conversions undone."""

import re
from functools import partial

import torch

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.gguf.config import ROTARY_TENSORS
from logitpack.checkpoints.gguf.file import Contents, Entry
from logitpack.errors import InputError
from logitpack.families import Family
from logitpack.layers.quantization import Values, dense, select_rows

_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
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
    "attn_sinks": "attention",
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
}
_EXCEPTIONS = {"gpt-oss": {"post_attention_norm": "feed_forward_norms.input"}}
# In these, the two halves of each query and key head are interleaved, as llama.cpp rotates pairs.
_INTERLEAVED = ("granite", "llama", "mistral3", "smollm3")


def read_tensors(contents: Contents, family: Family) -> dict[str, Stored]:
    architecture = contents.metadata["general.architecture"]
    modules, head_dim = _MODULES | _EXCEPTIONS.get(architecture, {}), family.architecture.head_dim
    tensors = {}
    for name, entry in contents.entries.items():
        if name in ROTARY_TENSORS:
            continue
        parts = match.groupdict() if (match := _NAME.fullmatch(name)) else {}
        block = f"decoder.blocks.{parts['block']}." if parts.get("block") else ""
        if (ours := block + modules.get(parts.get("module", ""), "")) not in family.sources:
            raise InputError(
                f"{entry.file.path} has the tensor {name}, for which logitpack's {architecture} "
                "has no place; convert the model again, or use its original checkpoint"
            )
        source, module = family.source(ours), parts["module"]
        theirs = f"{source.module}.{'sinks' if module == 'attn_sinks' else parts['kind']}"
        if source.fused:
            for index in range(entry.shape[0]):
                expert = entry.expert(index)
                tensors[theirs.format(index)] = Stored(expert.shape, expert.read, True)
        elif module in ("attn_q", "attn_k") and architecture in _INTERLEAVED:
            tensors[theirs] = Stored(entry.shape, partial(_in_halves, entry, head_dim), True)
        elif source.offset:
            tensors[theirs] = Stored(entry.shape, partial(_less, entry, source.offset), True)
        else:
            tensors[theirs] = Stored(entry.shape, entry.read, outputs_first=True)
    return tensors


def _in_halves(entry: Entry, head_dim: int) -> Values:
    rows = torch.arange(entry.shape[0], device="cpu").view(-1, head_dim // 2, 2)
    return select_rows(entry.read(), rows.mT.flatten())


def _less(entry: Entry, offset: float) -> Values:
    """GGUF stores a norm's whole weight, where Gemma's checkpoints store it less one."""
    return dense(entry.read(), torch.float32) - offset
