"""llama.cpp, through its C interface, on a GGUF file that is written from the same checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.contenders.contender import Absent, peer_module
from benchmarks.cpu.runner import Job, Runner
from logitpack.arrays import Floats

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
}


def write_gguf(name: str, kind: str, path: Path) -> None:
    """The matrices get the type `kind`. There is no tokenizer, since the work is in token ids."""
    gguf, transformers = peer_module("gguf"), peer_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type != "llama" or rope.get("rope_type") != "default":
        raise Absent("the benchmark writes GGUF only for Llama models with plain rotary positions")
    writer = gguf.GGUFWriter(path, "llama")
    for key, attribute in _KEYS.items():
        value = getattr(config, attribute)
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"llama.{key}", value)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for own, weight in transformers.AutoModelForCausalLM.from_pretrained(name).named_parameters():
        values = weight.detach().float()
        if ".q_proj." in own or ".k_proj." in own:  # llama.cpp rotates neighbouring entries.
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        raw = gguf.quantize(values.contiguous().numpy(), stored)
        writer.add_tensor(names.get_name(own, (".weight", ".bias")), raw, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp(Runner):
    def __init__(self, name: str, kind: str, length: int) -> None:
        self._c = c = peer_module("llama_cpp")
        peer_module("llama_cpp._logger").set_verbose(False)
        c.llama_backend_init()
        with TemporaryDirectory() as folder:
            write_gguf(name, kind, path := Path(folder, "model.gguf"))
            model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
        if not model:
            raise Absent(f"it could not load the model in {kind}")
        self._vocab = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        self._contexts = {}
        for flash_attention in (False, True):
            params = c.llama_context_default_params()
            params.n_ctx = params.n_batch = params.n_ubatch = length
            params.n_threads = params.n_threads_batch = torch.get_num_threads()
            params.flash_attn_type = int(flash_attention)
            self._contexts[flash_attention] = c.llama_init_from_model(model, params)

    def settings(self, job: Job) -> Sequence[bool]:
        """Whether to use flash attention."""
        return list(self._contexts)

    def forget(self) -> None:
        for context in self._contexts.values():
            self._c.llama_memory_clear(self._c.llama_get_memory(context), False)

    def run(self, job: Job, setting: bool) -> Floats:
        """It takes one sequence, and answers for its last position only."""
        (window,), context = job.windows, self._contexts[setting]
        first = logits = self._forward(context, window.ids.tolist()).copy()
        for _ in range(job.new_tokens - 1):
            logits = self._forward(context, [int(logits.argmax())])
        target = first.argmax() if job.new_tokens else window.request().continuation[0]
        return torch.from_numpy(first).log_softmax(0).numpy()[[target]]

    def _forward(self, context: Any, ids: list[int]) -> Floats:
        c = self._c
        tokens = (c.llama_token * len(ids))(*ids)
        if status := c.llama_decode(context, c.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(c.llama_get_logits_ith(context, -1), (self._vocab,))
