"""The text model of Gemma 4 12B: Gemma 4's, without experts or per-layer embeddings."""

from logitpack.families import gemma4_text
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(max_position_embeddings=262144, sliding_window=1024)
    config.assume(hidden_size_per_layer_input=0)
    for key in ("hidden_size_per_layer_input", "enable_moe_block"):
        if config.get(key):
            config.refuse(key, "only the model_type gemma4_text has that")
    return gemma4_text.describe(config)
