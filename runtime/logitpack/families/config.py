"""Reads config.json. It checks the type and size of each setting, and refuses unread ones."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeGuard, TypeVar

from logitpack.errors import InputError
from logitpack.layers.architecture import Activation, Architecture, Rotary

T = TypeVar("T")

# These are the largest sizes that a config may give, far above those of any published model.
# Describing a model takes time and memory in proportion to its sizes, before any weight is read.
MAX_LAYERS = 2**10
MAX_HEADS = 2**10
MAX_HEAD_SIZE = 2**12
MAX_EXPERTS = 2**12  # This is for one layer.
MAX_TOTAL_EXPERTS = 2**18
MAX_WIDTH = 2**20
MAX_VOCAB = 2**22
_MAX_LABELS = 2**20
MAX_POSITIONS = 2**27
MAX_LEARNED_POSITIONS = 2**20
MAX_SIZE = 2**31 - 1  # This is for sizes that cost nothing, such as a window's.

_LIMITS = {
    key: limit
    for keys, limit in [
        ("num_hidden_layers n_layer n_layers num_layers num_decoder_layers", MAX_LAYERS),
        ("num_kv_shared_layers", MAX_LAYERS),
        ("num_attention_heads n_head n_heads num_heads num_key_value_heads", MAX_HEADS),
        ("num_global_key_value_heads linear_num_key_heads linear_num_value_heads", MAX_HEADS),
        ("head_dim global_head_dim d_kv linear_key_head_dim linear_value_head_dim", MAX_HEAD_SIZE),
        ("hidden_size_per_layer_input linear_conv_kernel_dim", MAX_HEAD_SIZE),
        ("relative_attention_num_buckets type_vocab_size", MAX_HEAD_SIZE),
        ("num_experts num_local_experts", MAX_EXPERTS),
        ("hidden_size n_embd n_embed d_model dim word_embed_proj_dim projection_dim", MAX_WIDTH),
        ("intermediate_size n_inner ffn_dim d_ff hidden_dim", MAX_WIDTH),
        ("moe_intermediate_size shared_expert_intermediate_size", MAX_WIDTH),
        ("vocab_size", MAX_VOCAB),
        ("num_labels", _MAX_LABELS),
        ("max_position_embeddings original_max_position_embeddings", MAX_POSITIONS),
        ("n_positions seq_length", MAX_POSITIONS),
    ]
    for key in keys.split()
}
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
_ROTARY_KEYS = {key for key in _MEANINGFUL if "rope" in key or "rotary" in key}
_TRAINED = "original_max_position_embeddings"
_FACTORS = ("factor", "partial_rotary_factor")  # For these, 1 is the same as absent.
_ROPE_TYPES = {
    kind: kind
    for kind in ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def is_list_of(value: Any, length: int, is_valid: Callable[[Any], bool]) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) == length and all(map(is_valid, value))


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
        most = most or _LIMITS.get(key, MAX_SIZE)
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
        if not _is_positive(number):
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
            if key not in _ROTARY_KEYS:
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
            spans_all = _is_positive(value) and value >= architecture.max_positions
            is_off = not value or self._settings.get("use_sliding_window") is False
            return is_off or (spans_all and not architecture.stretches)
        if key == "auto_map" and isinstance(value, dict):
            return all(name.endswith(("Tokenizer", "Processor")) for name in value)
        return False

    def _sets(self, key: str) -> str:
        return f"config.json sets {self._within}{key} = {self._settings.get(key)!r:.200}"

    def _missing(self, key: str) -> NoReturn:
        raise InputError(f"config.json lacks {self._within}{key}; add it")


class _Rotation(NamedTuple):
    rotary: Rotary
    limit: int  # The number of positions that the rotation covers.
    stretches: bool  # Whether it is defined beyond `limit` too.


def rotary_settings(config: Config) -> dict[str, Any]:
    """transformers 4 keeps the scaling in `rope_scaling`, and 5 keeps all in `rope_parameters`."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if not scaling:
        return parameters
    for key in sorted(parameters.keys() & {"rope_theta", "partial_rotary_factor"}):
        if parameters[key] != scaling.get(key, config.get(key)):
            Config(parameters, within="rope_parameters.").ignore(key, "beside rope_scaling")
    return scaling


def by_layer_type(
    config: Config, full_theta: float, sliding_theta: float
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rotary settings of the layers without a window, and of those with one."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if parameters.keys() - {"full_attention", "sliding_attention"}:
        config.refuse(
            "rope_parameters", "it must be split into full_attention and sliding_attention"
        )
    types = Config(parameters, within="the rotary setting ")
    return (
        {"rope_theta": full_theta} | types.section("full_attention") | scaling,
        {"rope_theta": sliding_theta} | types.section("sliding_attention"),
    )


def read_rotary(
    config: Config,
    head_dim: int,
    theta: float,
    *,
    share: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> _Rotation:
    """The rotation that `settings` describe. By default they are the config's own.

    `theta` and `share`, the fraction of a head that rotates, apply if `settings` lack them. A
    family that passes no `share` always rotates whole heads.
    """
    settings = rotary_settings(config) if settings is None else settings
    own = Config(settings, within="the rotary setting ")
    kind = own.choice("rope_type" if "rope_type" in settings else "type", _ROPE_TYPES, "default")

    def given_share() -> float:
        general = config.number("partial_rotary_factor", 1.0) if share is None else share
        return own.number("partial_rotary_factor", general)

    if kind == "proportional":
        own_share = 1.0  # Its pairs span the whole head, and the share says how many of them turn.
    elif share is None and kind == "default":
        own_share = 1.0  # transformers then rotates whole heads, whatever the config says.
    else:
        own_share = given_share()
    dims = int(head_dim * own_share)
    if (share is None and own_share != 1) or dims % 2 or not 0 < dims <= head_dim:
        raise InputError(
            f"config.json's partial_rotary_factor and head size rotate {dims} of each head's "
            f"{head_dim} entries, which logitpack does not compute for this family"
        )
    rotary = Rotary(dims, own.number("rope_theta", theta))
    limit = config.size("max_position_embeddings")
    trained = config.size(_TRAINED, default=own.size(_TRAINED, default=limit))

    if kind == "linear":
        rotary = replace(rotary, factor=own.number("factor"))
    elif kind == "proportional":
        rotary = _proportional(own, rotary, given_share())
    elif kind == "llama3":
        rotary = _llama3(own, rotary, trained)
    elif kind == "yarn":
        rotary = _yarn(own, rotary, own.number("factor", limit / trained), trained)
    # Past the trained length, the next two kinds change the angles of earlier positions too. A
    # prefix's logits would then depend on what follows it, so that length is their limit.
    elif kind == "dynamic":
        own.number("factor")  # It is only checked, as it has no effect within the limit.
    elif kind == "longrope":
        rotary = _longrope(own, rotary, own.number("factor", limit / trained), trained)
        limit = min(limit, trained)
    for key in sorted(settings.keys() - own.read - {"type", "finetuned"}):
        if settings[key] is not None and not (key in _FACTORS and settings[key] == 1):
            own.ignore(key, f"for the rope type {kind!r}")
    return _Rotation(rotary, limit, stretches=kind in ("linear", "yarn"))


def _proportional(own: Config, rotary: Rotary, share: float) -> Rotary:
    if share > 1:
        own.refuse("partial_rotary_factor", "it must be at most 1")
    still_pairs = rotary.dims // 2 - int(share * rotary.dims // 2)
    return replace(rotary, factor=own.number("factor", 1.0), still_pairs=still_pairs)


def _llama3(own: Config, rotary: Rotary, trained: int) -> Rotary:
    turns = own.number("low_freq_factor"), own.number("high_freq_factor")
    if turns[0] >= turns[1]:
        own.refuse("high_freq_factor", "it must be above low_freq_factor")
    factor = own.number("factor")
    return replace(rotary, factor=factor, blend="llama3", turns=turns, trained_length=trained)


def _yarn(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = own.optional_number("mscale"), own.optional_number("mscale_all_dim")
    magnitude = own.number(
        "attention_factor", gain(above) / gain(below) if above and below else gain(1)
    )
    turns = own.optional_number("beta_slow") or 1.0, own.optional_number("beta_fast") or 32.0
    return replace(
        rotary,
        magnitude=magnitude,
        factor=factor,
        blend="yarn" if own.flag("truncate", True) else "yarn_unrounded",
        turns=turns,
        trained_length=trained,
    )


def _longrope(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    own.get("long_factor")  # It applies only past `trained`, which `read_rotary` rules out.
    factors, pairs = own.get("short_factor"), rotary.dims // 2
    if not is_list_of(factors, pairs, _is_positive):
        own.refuse("short_factor", f"it must list {pairs} positive numbers")
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return replace(
        rotary,
        magnitude=own.number("attention_factor", magnitude),
        factor=tuple(map(float, factors)),
    )
