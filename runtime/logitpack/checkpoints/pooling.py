"""How a checkpoint turns a text into one vector, by sentence-transformers' files or by GGUF's."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from logitpack.arguments import integer
from logitpack.checkpoints.gguf.file import Contents, Metadata
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.modules import EMBEDDING, KINDS, Module, Normalize, read_module
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import Error, InputError

# Each of sentence-transformers' modes, in the order in which its older versions join them.
_MODES = {
    "cls": "cls",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weightedmean",
    "lasttoken": "last",
}
# Before version 5.4, sentence-transformers wrote a flag for each mode. These have other names.
_FLAGS = {"cls_token": "cls"} | {f"{mode}_tokens": mode for mode in ("max", "mean", "weightedmean")}
# These are the values of llama.cpp's `llama_pooling_type`. It does not pool for 0.
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
# The first versions named the Transformer module's file after the model.
_FILE_NAMES = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
# These settings would change the hidden states.
_LACKING = ("config_args", "config_kwargs", "processing_kwargs")
_HARMLESS_TOKENIZER_OPTIONS = {"model_max_length", "padding_side", "trust_remote_code"}
_FAULTS = (Error, OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)
# What the Transformer module passes on, for each of its tasks.
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}


@dataclass(frozen=True)
class Pooling:
    # The vectors of several modes are joined. A CrossEncoder has none if the model's head scores.
    modes: tuple[str, ...] = ("last",)
    modules: tuple[Module, ...] = ()  # These follow the pooling.
    truncate_dim: int | None = None  # Then a vector keeps this many numbers.
    normalize: bool = False  # This is the last step.
    prompts: Mapping[str, str] = field(default_factory=dict)  # These are by name.
    default_prompt: str = ""
    include_prompt: bool = True  # The tokens of a prompt before a text are pooled too.
    as_chat: bool = False  # A text is a user's message, and a prompt is a system message.
    do_lower_case: bool = False
    max_tokens: int | None = None
    from_gguf: bool = False
    # The settings are then for `classify`, and not for `embed`. It is None if no file could tell.
    is_cross_encoder: bool | None = False
    activation: str | None = None  # A CrossEncoder applies the class of this name to its logits.
    # A language model that reranks scores with the first token's logit, less any second token's.
    score_tokens: tuple[int, ...] = ()
    unsupported: str | None = None  # A step after the hidden states that logitpack lacks.
    refusal: str | None = None  # Why even the checkpoint's hidden states cannot be had.

    @property
    def labels(self) -> tuple[str, ...]:
        """Those of a CrossEncoder whose own modules give its logits."""
        count = 1 if self.score_tokens else 0
        if self.is_cross_encoder and self.modules:
            count = self.modules[-1].outputs or 0
        return tuple(f"LABEL_{index}" for index in range(count))

    @property
    def changes_logits(self) -> bool:
        """Whether `classify` gives other logits by default than it would without these settings."""
        steps = (self.default_prompt, self.as_chat, self.do_lower_case, self.modules)
        return bool(self.is_cross_encoder and any(steps))

    def digest(self) -> str:
        """Defaults are left out, so that a new field changes no digest."""
        plain = vars(Pooling())
        changed = {key: value for key, value in vars(self).items() if value != plain[key]}
        text = json.dumps(changed, sort_keys=True, default=lambda module: module.digest)
        return hashlib.sha256(text.encode()).hexdigest()


def read_pooling(saved: SavedModel, adapters: Sequence[Location] = ()) -> Pooling | None:
    """None for a plain model. A fault stops only `embed` or `classify`, so it is not raised here.

    The settings of the last of `adapters` that has any replace the model's.
    """
    for location in reversed(adapters if saved.gguf else [saved.location, *adapters]):
        if pooling := read_folder(location, saved.config):
            return pooling
    try:
        return _read_gguf(saved.gguf) if saved.gguf else None
    except _FAULTS as error:
        return _refusal(error, is_cross_encoder=False)


def read_folder(location: Location, config: Mapping[str, Any]) -> Pooling | None:
    """sentence-transformers' settings, if it has any. `config` is the model's config.json."""
    is_cross_encoder = None
    try:
        if not (path := location.find("modules.json")):
            return None
        settings = location.read_json("config_sentence_transformers.json")
        is_cross_encoder = settings.get("model_type") == "CrossEncoder"
        modules = json.loads(path.read_bytes())
        return _read_modules(location, config, modules, settings, is_cross_encoder)
    except _FAULTS as error:
        return _refusal(error, is_cross_encoder)


def _refusal(error: Exception, is_cross_encoder: bool | None) -> Pooling:
    damaged = f"its settings for pooling are damaged ({error!r:.100})"
    reason = error.reason if isinstance(error, Error) else damaged
    return Pooling(is_cross_encoder=is_cross_encoder, refusal=reason)


def _read_gguf(contents: Contents) -> Pooling | None:
    number = Metadata(contents).get("pooling_type")
    if not number and not contents.metadata.get("tokenizer.ggml.add_eos_token"):
        return None
    mode = _GGUF_MODES.get(number, f"type {number}") if number else "lasttoken"
    return _with_modes(Pooling(from_gguf=True), [mode])


def _read_modules(
    location: Location,
    config: Mapping[str, Any],
    modules: list[dict[str, Any]],
    settings: dict[str, Any],
    is_cross_encoder: bool,
) -> Pooling:
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", each["type"]) for each in modules]
    paths = [each["path"] for each in modules]
    other_modules = (
        f"its modules.json lists {', '.join(kinds)}, but logitpack computes only Transformer, "
        f"then Pooling, and then any of {', '.join(KINDS)}"
    )
    if is_cross_encoder and kinds == ["Transformer"]:
        task = "sequence-classification"
    elif is_cross_encoder and kinds == ["Transformer", "LogitScore"]:
        task = "text-generation"
    elif kinds[:2] == ["Transformer", "Pooling"]:
        task = "feature-extraction"
    else:
        raise InputError(other_modules)
    settings = _transformer_settings(location, paths[0], task) | settings
    # A SentenceTransformer always knows these two names.
    prompts = {} if is_cross_encoder else {"query": "", "document": ""}
    prompts |= {name: str(text or "") for name, text in settings.get("prompts", {}).items()}
    default_name = settings.get("default_prompt_name")
    pooling = Pooling(
        modes=(),
        prompts=prompts,
        default_prompt=prompts[default_name] if default_name else "",
        as_chat="message" in settings.get("modality_config", {}),
        do_lower_case=bool(settings.get("do_lower_case")),
        max_tokens=_max_tokens(location, settings, config),
        is_cross_encoder=is_cross_encoder,
        activation=settings.get("activation_fn"),
    )
    if len(modules) == 1:
        return pooling

    if not (second := location.read_json(f"{paths[1]}/config.json")):
        raise location.missing(f"it lacks {paths[1]}/config.json")
    if kinds[1] == "LogitScore":
        tokens = [second["true_token_id"], second.get("false_token_id")]
        ids = [integer("a token of LogitScore", each, 0) for each in tokens if each is not None]
        return replace(pooling, score_tokens=tuple(ids))
    pooling = replace(pooling, include_prompt=bool(second.get("include_prompt", True)))
    pooling = _with_modes(pooling, _modes(second))
    if not set(kinds[2:]) <= set(KINDS):
        return replace(pooling, normalize="Normalize" in kinds, unsupported=other_modules)
    later = [each for each in zip(kinds[2:], paths[2:], strict=True) if each[0] != "Dropout"]
    if is_cross_encoder and (not later or later[-1][0] != "Dense"):
        raise InputError(f"its modules.json lists {', '.join(kinds)}, with no Dense for the scores")
    return _with_modules(pooling, location, later, settings.get("truncate_dim"))


def _transformer_settings(location: Location, path: str, task: str) -> dict[str, Any]:
    names = (f"{path}/sentence_{name}_config.json".lstrip("/") for name in _FILE_NAMES)
    settings = next(filter(None, map(location.read_json, names)), {})
    lacking = {key: settings[key] for key in _LACKING if settings.get(key)}
    if (saved_task := settings.get("transformer_task") or "feature-extraction") != task:
        lacking["transformer_task"] = saved_task
    for modality in ("text", "message"):
        entry = settings.get("modality_config", {}).get(modality)
        if entry and entry["method_output_name"] != _OUTPUTS[task]:
            lacking["method_output_name"] = entry["method_output_name"]
    if key := next(iter(lacking), None):
        raise InputError(f"it sets {key} = {lacking[key]!r:.100}, which logitpack lacks")
    return settings


def _with_modules(
    pooling: Pooling, location: Location, later: list[tuple[str, str]], truncate_dim: Any
) -> Pooling:
    """`later` has the kind and the path of each module after the pooling."""
    modules = []
    for index, (kind, path) in enumerate(later, 1):
        gives_scores = pooling.is_cross_encoder and index == len(later)
        modules.append(read_module(location, kind, path, "scores" if gives_scores else EMBEDDING))
    if truncate_dim is not None and not pooling.is_cross_encoder:
        pooling = replace(pooling, truncate_dim=integer("truncate_dim", truncate_dim, 1))
    elif modules and isinstance(modules[-1], Normalize):
        return replace(pooling, modules=tuple(modules[:-1]), normalize=True)
    return replace(pooling, modules=tuple(modules))


def _max_tokens(
    location: Location, settings: Mapping[str, Any], config: Mapping[str, Any]
) -> int | None:
    """Older versions save the limit among their own settings, and version 6 in the tokenizer's."""
    options = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    if others := options.keys() - _HARMLESS_TOKENIZER_OPTIONS:
        raise InputError(f"it gives its tokenizer the option {min(others)}, which logitpack lacks")
    if limit := options.get("model_max_length") or settings.get("max_seq_length"):
        return int(limit)
    tokenizer_limit = location.read_json("tokenizer_config.json").get("model_max_length")
    limits = (tokenizer_limit, config.get("max_position_embeddings"))
    return min((int(each) for each in limits if each), default=None)


def _modes(config: Mapping[str, Any]) -> list[str]:
    if given := config.get("pooling_mode"):
        return [given] if isinstance(given, str) else list(given)
    flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
    names = [
        _FLAGS.get(name, name) for name in (key.removeprefix("pooling_mode_") for key in flags)
    ]
    known = [mode for mode in _MODES if mode in names]
    return known + [name for name in names if name not in known] or ["mean"]


def _with_modes(pooling: Pooling, modes: list[str]) -> Pooling:
    if unknown := [mode for mode in modes if mode not in _MODES]:
        reason = f"its pooling is {unknown[0]}, but logitpack computes only {', '.join(_MODES)}"
        return replace(pooling, unsupported=reason)
    return replace(pooling, modes=tuple(_MODES[mode] for mode in modes))
