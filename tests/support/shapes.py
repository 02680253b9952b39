"""Configs of published models, for tests that need their shapes and no weights."""

import json

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def config_folder(folder, **changes):
    """Llama-3-8B's config with `changes`, alone in `folder`."""
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B | changes))
    return folder
