"""Reads `lamorel_args`, which may be an OmegaConf node, a dict or a namespace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logitpack.arguments import flag, integer, one_of
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.choice import choose
from logitpack.backends.sizing import DEFAULT_MAX_LENGTH
from logitpack.checkpoints.location import Hub
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import InputError
from logitpack.families import describe
from logitpack.integrations._adapting import load_keywords, refuse

# A compiled encoder runs at its full length for every call, so it gets a smaller default.
_COMPILED_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Settings:
    model_path: str
    is_encoder_decoder: bool
    pre_encode_inputs: bool
    minibatch_size: int
    seed: int
    load_options: dict[str, Any]

    @classmethod
    def read(cls, config: Any, load_options: Mapping[str, Any]) -> "Settings":
        def setting(name: str, default: Any = None) -> Any:
            return _find(config, f"llm_args.{name}", default)

        if setting("model_path") is None:
            raise InputError("the config has no llm_args.model_path; pass its lamorel_args part")
        several = _find(config, "distributed_setup_args.n_rl_processes", 1) != 1
        refuse({"n_rl_processes above 1": several}, "batch all the environments in one process")

        own = {"pretrained": setting("pretrained", True), "load_in_4bit": setting("load_in_4bit")}
        options = load_keywords({**own, **load_options})
        backend, _ = choose(options.get("backend", "auto"), options.get("device"))
        if not BACKENDS[backend].compiles and not setting("parallelism.use_gpu", True):
            options.setdefault("device", "cpu")
        if options.get("max_length") is None:
            options["max_length"] = _max_length(setting("model_path"), options, backend)
        return cls(
            setting("model_path"),
            one_of("model_type", setting("model_type"), ["causal", "seq2seq"]) == "seq2seq",
            flag("pre_encode_inputs", setting("pre_encode_inputs", False)),
            integer("minibatch_size", setting("minibatch_size", 64), 1),
            integer("seed", setting("seed", 42), 0),
            options,
        )


def _max_length(name: str, options: Mapping[str, Any], backend: str) -> int | None:
    """lamorel never cuts a context, and T5 or Bloom can read more than their configs state."""
    hub = Hub(options.get("token"))
    saved = SavedModel(name, options.get("revision"), hub, options.get("gguf_file"))
    architecture = describe(saved.config).architecture
    longer = _COMPILED_MAX_LENGTH if BACKENDS[backend].compiles else DEFAULT_MAX_LENGTH
    return longer if architecture.stretches and architecture.max_positions < longer else None


def _find(node: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        node = node.get(key) if isinstance(node, Mapping) else getattr(node, key, None)
    return default if node is None else node
