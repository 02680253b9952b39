"""PEFT's LoRA adapters, which are merged into the weights as those are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from logitpack.checkpoints.files import Stored
from logitpack.errors import InputError

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!weight$)[^.]+)?(?:\.weight)?")
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # others alter the base model


@dataclass(frozen=True)
class Change:
    """`scale * up @ down`, added to one module's weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float

    def delta(self, inputs_first: bool) -> Tensor:
        delta = self.up.float() @ self.down.float() * self.scale
        return delta.T if inputs_first else delta


@dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any] | None = None
    changes: Mapping[str, Change] = field(default_factory=dict)  # by the name of the weight
    replacements: Mapping[str, Stored] = field(default_factory=dict)  # trained whole

    @property
    def names(self) -> set[str]:
        return {*self.changes, *self.replacements}


def split_adapter(
    tensors: Mapping[str, Stored], config: Mapping[str, Any] | None
) -> tuple[dict[str, Stored], Adapter | None]:
    """Separate the base model's tensors, under their own names, from the adapter's."""
    factors: dict[str, dict[str, Tensor]] = {}
    others = {}
    for given, stored in tensors.items():
        name = given.removeprefix("base_model.model.")
        if not (match := _FACTOR.fullmatch(name)):
            others[name] = stored
        elif match[3] in factors.setdefault(match[1], {}):
            raise InputError(f"{match[1]} has several adapters; pass the tensors of one")
        else:
            factors[match[1]][match[3]] = stored.read().clone()
    if not factors:
        return others, None
    if config is None:
        raise InputError("these are LoRA weights, whose scale is unknown; pass lora_config= too")

    base, replacements = {}, {}
    for name, stored in others.items():
        plain = re.sub(r"\.(base_layer|original_module)\b", "", _SAVED_COPY.sub("", name))
        if ".original_module." not in name and _is_trained_whole(plain, config):
            replacements[plain] = Stored.of(stored.read().clone())
        else:
            base[plain] = stored
    changes = {
        f"{module}.weight": _change(module, pair, config) for module, pair in factors.items()
    }
    return base, Adapter(config, changes, replacements)


def checked_config(config: Any) -> dict[str, Any]:
    """`config` is a `peft.LoraConfig` or the contents of adapter_config.json."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping) or not {"r", "lora_alpha"} <= config.keys():
        kind = config.get("peft_type") if isinstance(config, Mapping) else type(config).__name__
        raise InputError(f"only LoRA adapters, with r and lora_alpha, are supported, not {kind}")
    unusual = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        unusual.append("peft_type")
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        unusual.append("init_lora_weights")
    for key in unusual:
        raise InputError(
            f"the adapter sets {key} = {config[key]!r}, and only plain LoRA is supported; "
            "merge it with PEFT's merge_and_unload, and load the result"
        )
    return dict(config)


def _is_trained_whole(name: str, config: Mapping[str, Any]) -> bool:
    if name.endswith(".bias") and config.get("bias", "none") != "none":
        return True
    return any(f"{module}." in name for module in config.get("modules_to_save") or ())


def _change(module: str, pair: Mapping[str, Tensor], config: Mapping[str, Any]) -> Change:
    def setting(key: str, patterns: str) -> float:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(config[key])

    if len(pair) < 2:
        raise InputError(f"{module} needs both lora_A and lora_B; pass the whole adapter")
    down, up, rank = pair["A"], pair["B"], setting("r", "rank_pattern")
    if down.ndim != 2 or up.ndim != 2 or not len(down) == up.shape[1] == rank:
        raise InputError(
            f"{module} has LoRA factors of {list(down.shape)} and {list(up.shape)}, but the "
            f"adapter's config gives rank {rank:g}; pass the config that it was trained with"
        )
    alpha = setting("lora_alpha", "alpha_pattern")
    return Change(down, up, alpha / (rank**0.5 if config.get("use_rslora") else rank))
