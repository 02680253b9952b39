"""PEFT's LoRA adapters, which are merged into the weights as those are read."""

import copy
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from logitpack.checkpoints.files import LazyTensor, unwrapped
from logitpack.errors import InputError
from logitpack.layers.quantization import dense

# In a live PEFT model, a tensor's name includes the adapter's, such as ".default". Files omit it.
_OWNER = r"(?:\.(?!weight$|bias$)(?P<owner>[^.]+))?"
_FACTOR = re.compile(rf"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB]){_OWNER}(?:\.weight)?")
_TRAINED_COPY = re.compile(rf"\.modules_to_save{_OWNER}")
_FROZEN = re.compile(r"\.(base_layer|original_module)\b")

# Settings that switch on a variant, which PEFT names use_x or x_config as a rule.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_|megatron_|runtime_).*_config|alora_invocation_tokens"
    r"|layer_replication|lora_bias|target_parameters|trainable_token_indices"
)
# Any other init_lora_weights alters the base model.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class _LoraFactors:
    """`scale * up @ down`, added to one module's weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float

    def delta(self, inputs_first: bool) -> Tensor:
        delta = self.up.float() @ self.down.float() * self.scale
        return delta.T if inputs_first else delta


@dataclass(frozen=True)
class Adapter:
    """Each mapping is by the name of the base model's tensor. The default one changes nothing."""

    config: Mapping[str, Any] | None = None
    changes: Mapping[str, _LoraFactors] = field(default_factory=dict)
    # These were trained in full, and not through LoRA's factors.
    replacements: Mapping[str, LazyTensor] = field(default_factory=dict)
    # Weights of the base model that were saved with it, such as embeddings. They stay tied.
    frozen: Mapping[str, LazyTensor] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        """The weights that it has trained."""
        return {*self.changes, *self.replacements}

    @property
    def is_for_classifying(self) -> bool:
        """Without a task, PEFT records the class of the model that was adapted."""
        config = self.config or {}
        mapping = config.get("auto_mapping")
        adapted = str(mapping.get("base_model_class")) if isinstance(mapping, Mapping) else ""
        return config.get("task_type") == "SEQ_CLS" or adapted.endswith("SequenceClassification")

    @property
    def keeps_head_tied(self) -> bool:
        """PEFT ties the head to a trained embedding only if the config names one in these words."""
        config = self.config or {}
        names = {str(each).rpartition(".")[2] for each in config.get("modules_to_save") or ()}
        return bool(config.get("ensure_weight_tying") and names & {"embed_tokens", "lm_head"})

    def without(self, names: Container[str]) -> "Adapter":
        def kept(parts: Mapping[str, Any]) -> dict[str, Any]:
            return {name: each for name, each in parts.items() if name not in names}

        return Adapter(self.config, kept(self.changes), kept(self.replacements), kept(self.frozen))


def split_adapter(
    tensors: Mapping[str, LazyTensor], config: Mapping[str, Any] | None
) -> tuple[dict[str, LazyTensor], Adapter | None]:
    """Separate the base model's tensors, under their own names, from the adapter's."""
    others = unwrapped(tensors)
    matches = [match for name in others if (match := _FACTOR.fullmatch(name))]
    if not matches:
        return others, None
    if config is None:
        raise InputError("these are LoRA weights, whose scale is unknown; pass lora_config= too")
    if len({match["owner"] for match in matches}) > 1:
        raise InputError("these are the weights of several adapters; pass those of one")

    factors: dict[str, dict[str, Tensor]] = {}
    for match in matches:
        factors.setdefault(match["module"], {})[match["side"]] = dense(others.pop(match[0]).read())
    base, replacements = {}, {}
    # A live model's names show which modules are trained whole. Of a file, only the config tells.
    is_live = matches[0]["owner"] is not None
    for name, stored in others.items():
        plain = _FROZEN.sub("", _TRAINED_COPY.sub("", name))
        if _is_trained_whole(name, config, is_live):
            replacements[plain] = stored
        else:
            base[plain] = stored
    changes = {f"{name}.weight": _factors_of(name, pair, config) for name, pair in factors.items()}
    return base, Adapter(config, changes, replacements)


def required(adapter: Adapter | None) -> Adapter:
    if adapter is None:
        raise InputError("the adapter has no lora_A or lora_B weights; check how it was saved")
    return adapter


def checked_config(config: Any) -> dict[str, Any]:
    """`config` is a `peft.LoraConfig` or the contents of adapter_config.json."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InputError(f"expected a LoraConfig or a dict, not {type(config).__name__}")
    unusual = [key for key in config if config[key] and _VARIANT.fullmatch(str(key))]
    if config.get("init_lora_weights") not in _PLAIN_INITS:
        unusual.append("init_lora_weights")
    if config.get("peft_type", "LORA") != "LORA":
        unusual.append("peft_type")
    if unusual:
        raise InputError(
            f"the adapter sets {unusual[-1]} = {config[unusual[-1]]!r:.60}, and only plain LoRA "
            "is supported; merge it with PEFT's merge_and_unload, and load the result"
        )
    return copy.deepcopy(dict(config))


def _is_trained_whole(name: str, config: Mapping[str, Any], is_live: bool) -> bool:
    if ".original_module." in name:
        return False
    trains_biases = config.get("bias", "none") != "none"
    if _TRAINED_COPY.search(name) or (trains_biases and name.endswith(".bias")):
        return True
    modules = [] if is_live else list(config.get("modules_to_save") or ())
    if modules and config.get("ensure_weight_tying"):  # The head then follows the embedding.
        modules += ["lm_head", "embed_out"]
    return any(f"{module}." in name for module in modules)  # Early PEFT matched any ending.


def _factors_of(module: str, pair: Mapping[str, Tensor], config: Mapping[str, Any]) -> _LoraFactors:
    if len(pair) < 2:
        raise InputError(f"{module} needs both lora_A and lora_B; pass the whole adapter")
    down, up = pair["A"], pair["B"]
    rank = _setting(module, config, "r", "rank_pattern")
    if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1] == rank:
        raise InputError(
            f"{module} has LoRA factors of {list(down.shape)} and {list(up.shape)}, but the "
            f"adapter's config gives rank {rank:g}; pass the config that it was trained with"
        )
    alpha = _setting(module, config, "lora_alpha", "alpha_pattern")
    return _LoraFactors(down, up, alpha / (rank**0.5 if config.get("use_rslora") else rank))


def _setting(module: str, config: Mapping[str, Any], key: str, exceptions: str) -> float:
    """A module's rank or alpha: from the first pattern that matches it, or else `config[key]`."""
    try:
        for pattern, value in (config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(config[key])
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise InputError(
            f"the adapter's config must give a number as {key}, and any {exceptions} must map "
            "regular expressions to numbers; pass the config that it was trained with"
        ) from None
