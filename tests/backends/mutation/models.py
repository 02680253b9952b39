"""Tiny models whose logits lie near -100, as GPT-2's do, and the options to load each with."""

from typing import NamedTuple

import torch

from tests.support.configs import VOCAB
from tests.support.models import reference_outputs, tiny_model

MEAN_LOGIT, SPREAD = -100.0, 3.0  # The spread is the standard deviation of a row of logits.

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_DENSE = _HEADS | {"num_hidden_layers": 4}
_MIXTURE = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": None}
_HYBRID = _DENSE | {"layer_types": ["linear_attention", "full_attention"] * 2}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_WINDOWED = _DENSE | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_WINDOWED |= {"sliding_window": 24}
# Rounding tips a close choice of the last expert, so a sharp router makes that expert count for
# little. DeltaNet's norm magnifies rounding too. Wrong experts still cost about half a nat.
_SCALES = {"embed_tokens": 10, ".gate.weight": 3.5, ".experts.": 0.55, "linear_attn.out_proj": 0.2}


class Setup(NamedTuple):
    family: str
    config: dict
    tp_degree: int
    layers_per_graph: int
    tokens: int  # in a pack
    cached_keys: tuple  # for each prefill bucket; the last is `max_length`
    block_bytes: int = 2**24  # A small value cuts attention into blocks of keys.

    @property
    def max_length(self):
        return self.cached_keys[-1]

    @property
    def decode_buckets(self):
        """The sequences and cached keys of each that a call can reach."""
        rows = 9 * self.max_length + self.tokens
        single = [(1, self.max_length)] * ("num_local_experts" in self.config)
        return [*single, *[(8, 2048)] * (rows > 2048), (32, rows)]

    @property
    def options(self):
        return {
            "backend": "neuron",
            "dtype": "bfloat16",
            "tp_degree": self.tp_degree,
            "dp_degree": 1,
            "layers_per_graph": self.layers_per_graph,
            "max_length": self.max_length,
            "prefix_cache": 8 * self.max_length,  # This keeps the KV cache small.
            "buckets": [(self.tokens, keys) for keys in self.cached_keys],
        }


# Packs of 512 take two launches of a head, and make a mixture group its tokens by expert.
# Packs of 32 share their heads with decoding, which saves compiling.
SETUPS = {
    "dense-1": Setup("llama", _DENSE | {"num_hidden_layers": 6}, 1, 2, 512, (64, 256)),
    "dense-2": Setup("llama", _DENSE, 2, 2, 128, (64, 256)),
    "mixture-1": Setup("mixtral", _MIXTURE | {"num_hidden_layers": 2}, 1, 1, 512, (64, 256)),
    "mixture-2": Setup("mixtral", _MIXTURE | {"num_hidden_layers": 3}, 2, 1, 128, (64, 192)),
    "hybrid-1": Setup("qwen3_5_text", _HYBRID, 1, 2, 128, (64, 256)),
    "hybrid-2": Setup("qwen3_5_text", _HYBRID, 2, 2, 32, (64, 160)),
    "windowed": Setup("ministral", _WINDOWED, 2, 2, 128, (64, 256)),
    "blockwise": Setup("llama", _DENSE | {"num_hidden_layers": 2}, 1, 1, 256, (64, 384), 2**18),
    "quick": Setup("llama", _DENSE | {"num_hidden_layers": 2}, 2, 1, 32, (32,)),
}
FULL_SIZE = [name for name in SETUPS if name != "quick"]


@torch.no_grad()
def reference_model(setup):
    """A transformers model in float32, whose weights are exact in bfloat16.

    As in GPT-2, one large feature of the hidden state lowers all logits together.
    """
    limit = {"max_position_embeddings": setup.max_length, "tie_word_embeddings": False}
    model = tiny_model(setup.family, **setup.config, **limit)
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    for name, weight in model.named_parameters():
        weight *= next((scale for part, scale in _SCALES.items() if part in name), 1)
    embedding[:, 0] = 8
    ids = torch.randint(VOCAB, [setup.max_length], generator=torch.Generator().manual_seed(0))
    hidden = reference_outputs(model, ids).hidden_states[-1][0]
    head[:, 0] = 0
    head *= SPREAD / (hidden @ head.T).std(1).mean()
    head[:, 0] = MEAN_LOGIT / hidden[:, 0].mean()
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model
