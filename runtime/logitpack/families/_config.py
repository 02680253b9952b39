"""Reads config.json, checks the type of each setting, and refuses those that no family read."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from logitpack.errors import InputError
from logitpack.families import _limits
from logitpack.layers.architecture import Activation, Architecture

T = TypeVar("T")

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Settings that change a model's answers somewhere, each with its harmless value. Configs also
# carry notes from training, so a key that is not here and that no family reads is left alone.
# Nor are the keys for biases here: a bias that the family lacks is refused among the tensors.
_MEANINGFUL: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "apply_residual_connection_post_layernorm": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "audio_config": {},
    "auto_map": {},
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "layer_norm_elementwise_affine": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "n_routed_experts": 0,
    "no_rope_layers": None,
    "num_experts": 0,
    "num_local_experts": 0,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_parameters": {},
    "rope_scaling": {},
    "scale_attn_weights": True,
    "sliding_window": None,
    "text_config": {},
    "transformers_weights": "model.safetensors",
    "use_bidirectional_attention": False,
    "use_qk_norm": False,
    "vision_config": {},
}
# Each family reads every rotary setting that transformers does, so an unread one only warns.
_ROTARY = {key for key in _MEANINGFUL if "rope" in key or "rotary" in key}


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


class Config:
    """The settings of a config.json, with a record of which have been read.

    Each default that a family passes must be that of transformers' config class for the family.
    `within` goes before a key in messages, to say which section of the file holds it.
    """

    def __init__(self, settings: Mapping[str, Any], within: str = "") -> None:
        self._settings, self._within = settings, within
        self.read: set[str] = set()

    def assume(self, **defaults: Any) -> None:
        """Give absent settings this family's defaults, before shared code reads them."""
        self._settings = {**defaults, **self._settings}

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self._settings.get(key, default)

    def size(self, *synonyms: str, default: int | None = None, most: int | None = None) -> int:
        """The first of `synonyms` that is set, as a positive integer. Null counts as absent."""
        for key in synonyms:
            if (size := self.optional_size(key, most=most)) is not None:
                return size
        return self._missing(synonyms[-1]) if default is None else default

    def optional_size(
        self, key: str, default: int | None = None, most: int | None = None
    ) -> int | None:
        """`most` replaces the key's usual limit."""
        size: int | None = self.get(key, default)
        if size is not None and not (type(size) is int and size > 0):
            self.refuse(key, "it must be a positive integer")
        most = most or _limits.BY_KEY.get(key, _limits.ANY_SIZE)
        if size is not None and size > most:
            self.refuse(key, f"logitpack's limit for it is {most:,}; correct the file")
        return size

    def count(self, key: str, default: int) -> int:
        """A positive integer or 0. Null counts as 0."""
        return (self.optional_size(key, default) or 0) if self.get(key, default) else 0

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Null counts as absent."""
        if (number := self.get(key)) is None:
            return self._missing(key) if default is None else default
        if not is_positive(number):
            self.refuse(key, "it must be a positive number")
        return float(number)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        """A positive number, or None if the setting is null or 0."""
        return self.number(key, default) if self.get(key, default) else None

    def flag(self, key: str, default: bool) -> bool:
        flag = self.get(key, default)
        if flag not in (True, False, None):
            self.refuse(key, "it must be true or false")
        return bool(flag)

    def section(self, key: str) -> dict[str, Any]:
        section = self.get(key) or {}
        if not isinstance(section, dict):
            self.refuse(key, "it must be an object")
        return dict(section)

    def nested(self, key: str) -> "Config":
        """A section that is a whole config of its own."""
        return Config(self.section(key) or self._missing(key), f"{self._within}{key}.")

    def choice(self, key: str, meanings: Mapping[str, T], default: str) -> T:
        name = self.get(key) or default
        if not isinstance(name, str) or name not in meanings:
            self.refuse(key, f"logitpack computes only {', '.join(meanings)}")
        return meanings[name]

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, _ACTIVATIONS, default)

    def head_dim(self, width: int, heads: int) -> int:
        """The size of a head, for the families in which it is always width / heads."""
        if width % heads:
            raise InputError(
                f"config.json's width of {width} does not divide into {heads} heads; correct one"
            )
        if self.size("head_dim", default=width // heads) != width // heads:
            self.refuse("head_dim", f"this family's heads have {width // heads} entries")
        return width // heads

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(f"{self._sets(key)}, but {reason}")

    def ignore(self, key: str, where: str) -> None:
        """Warn of a setting that has no effect in transformers, whatever its author meant."""
        message = f"{self._sets(key)}, which transformers ignores {where}; so does logitpack"
        warnings.warn(message, stacklevel=1)

    def check_unread(self, architecture: Architecture) -> None:
        """Refuse a setting that would change the results and that the family did not read."""
        for key, harmless in _MEANINGFUL.items():
            is_set = key not in self.read and self._settings.get(key) not in (None, harmless)
            if not is_set or self._holds_anyway(key, architecture):
                continue
            if key == "auto_map":
                self.refuse(key, "remote code is never run; if it is not needed, remove that")
            if key not in _ROTARY:
                self.refuse(key, "logitpack does not compute that for this family")
            self.ignore(key, "for this family")

    def _holds_anyway(self, key: str, architecture: Architecture) -> bool:
        """Whether a setting only describes what is computed without it, as converters' often do."""
        value, text = self._settings[key], self._settings.get("text_config")
        if "text_config" in self.read and isinstance(text, dict) and text.get(key) == value:
            return True  # The text model has judged its own copy.
        if key == "use_qk_norm":
            return architecture.qk_norm is not None
        if key == "alibi":
            return architecture.alibi
        if key in ("n_routed_experts", "num_experts", "num_local_experts"):
            return bool(value == (architecture.mixture.experts if architecture.mixture else 1))
        if key == "sliding_window":
            spans_all = is_positive(value) and value >= architecture.max_positions
            is_off = not value or self._settings.get("use_sliding_window") is False
            return is_off or (spans_all and not architecture.stretches)
        if key == "auto_map" and isinstance(value, dict):
            return all(name.endswith(("Tokenizer", "Processor")) for name in value)
        return False

    def _sets(self, key: str) -> str:
        return f"config.json sets {self._within}{key} = {self._settings.get(key)!r:.200}"

    def _missing(self, key: str) -> NoReturn:
        raise InputError(f"config.json lacks {self._within}{key}; add it")
