"""Finds a checkpoint's tokenizer and chat template, or those that were saved with its adapter."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from logitpack.checkpoints.gguf.tokenizer import read_tokenizer
from logitpack.checkpoints.location import DEFAULT_HUB, Hub, Location, is_denial
from logitpack.checkpoints.origin import tokenizer_rules
from logitpack.checkpoints.saved import SavedModel, special_token
from logitpack.errors import InputError
from logitpack.imports import collector_paused

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
# Without any of these, transformers builds an empty tokenizer and does not complain.
_FILES = (*_VOCABULARY_FILES, "tokenizer_config.json")
_MORE_TEMPLATES = "additional_chat_templates"


def load_tokenizer(
    given: Any, *beside: Location, revision: str | None = None, hub: Hub = DEFAULT_HUB
) -> Any:
    """`given` is a tokenizer, or its name at `revision`. None takes the first one in `beside`."""
    if isinstance(given, str | os.PathLike):
        location = Location(given, revision, None, hub)
        if not _has_tokenizer(location):
            raise location.missing(
                f"{given} has no tokenizer files, such as tokenizer.json; check the name"
            )
        return _load(location)
    if given is None:
        return next((_load(each) for each in beside if _has_tokenizer(each)), None)
    if not (callable(given) and hasattr(given, "decode")):
        raise InputError(
            f"tokenizer must be a transformers tokenizer or its name, not {given!r:.60}"
        )
    return given


def _has_tokenizer(location: Location) -> bool:
    return any(map(location.find, _FILES))


@collector_paused()
def _load(location: Location, **overrides: Any) -> Any:
    from transformers import AutoTokenizer

    name, arguments = location.folder or location.name, location.hub_arguments | overrides
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, config=_plain_config(location), trust_remote_code=False, **arguments
        )
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        if is_denial(error) and not arguments["local_files_only"]:
            return _load(location, local_files_only=True)
        cause = " ".join(str(error).split())
        raise InputError(
            f"the tokenizer of {location.name} failed to load ({cause:.300}); "
            "mend its files, or pass another as tokenizer="
        ) from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{location.name} lacks its tokenizer's vocabulary; add tokenizer.json")
    return tokenizer


def _plain_config(location: Location) -> Any:
    """A Llama's config.json in transformers' base class. With None, transformers reads the file.

    Importing `LlamaConfig` takes half as long as importing PyTorch. `AutoTokenizer` needs that
    class only if tokenizer_config.json names no class of its own, or names remote code.
    """
    from transformers import PretrainedConfig

    own = location.read_json("tokenizer_config.json")
    if not own.get("tokenizer_class") or "auto_map" in own:
        return None
    settings = location.read_json("config.json")
    if settings.get("model_type") != "llama" or "auto_map" in settings:
        return None
    config = PretrainedConfig()
    vars(config).update(settings)
    config.name_or_path = str(location.folder or location.name)
    return config


def saved_tokenizer(saved: SavedModel, adapters: Sequence[Location]) -> tuple[Any, Any]:
    """A model's tokenizer under these adapters, and its template if that is not the model's own."""
    try:
        base = read_tokenizer(saved.gguf) if saved.gguf else load_tokenizer(None, saved.location)
    except InputError:
        if not any(map(_has_vocabulary, adapters)):
            raise
        base = None
    tokenizer = reduce(adapted_tokenizer, adapters, base)
    before, after = (getattr(each, "chat_template", None) for each in (base, tokenizer))
    return tokenizer, (None if after == before else after)


def adapted_tokenizer(base: Any, adapter: Location, read: Callable[[Location], Any] = _load) -> Any:
    """The adapter's tokenizer and template, with those of `base` for whichever it lacks."""
    if _has_vocabulary(adapter):
        tokenizer = read(adapter)
        if not tokenizer.chat_template and base is not None:
            tokenizer.chat_template = base.chat_template
        return tokenizer
    if base is None:
        return None
    settings = adapter.read_json("tokenizer_config.json")
    _check_special_tokens(base, settings, adapter)
    if template := _template(adapter, settings):
        base = copy.copy(base)
        base.chat_template = template
    return base


def check_same_tokenizer(loaded: Any, adapter: Location) -> None:
    """Refuse an adapter that would give some text or chat other ids than `loaded` does."""
    own = adapted_tokenizer(loaded, adapter)
    if own.chat_template != loaded.chat_template:
        part = "chat template"
    elif own is not loaded and _rules(own) != _rules(loaded):
        part = "tokenizer"
    else:
        return
    raise InputError(
        f"{adapter.name} has another {part} than the loaded model, and an update changes only "
        "weights; give it to logitpack.load, or load the model with the tokenizer= to keep"
    )


def _has_vocabulary(adapter: Location) -> bool:
    return any(map(adapter.find, _VOCABULARY_FILES))


def _rules(tokenizer: Any) -> list[Any]:
    """Saving may rewrite a post-processor without changing it. The probe shows what it adds."""
    core, *probed = tokenizer_rules(tokenizer)
    return [core | {"post_processor": None, "decoder": None}, *probed]


def _template(adapter: Location, settings: dict[str, Any]) -> Any:
    """A template, or several by name. As in transformers, files come before the config's entry."""
    from transformers.utils.hub import list_repo_templates

    if not (default := adapter.find("chat_template.jinja")):
        given = settings.get("chat_template")
        if not isinstance(given, list):
            return given
        try:
            return {each["name"]: each["template"] for each in given}
        except (KeyError, TypeError):
            raise InputError(f"the chat_template of {adapter.name} is damaged; mend it") from None
    if adapter.folder:
        names = [path.stem for path in (adapter.folder / _MORE_TEMPLATES).glob("*.jinja")]
    else:
        listed = list_repo_templates(adapter.name, **adapter.hub_arguments)
        names = [name.removesuffix(".jinja") for name in listed]
    paths = {name: adapter.find(f"{_MORE_TEMPLATES}/{name}.jinja") for name in names}
    paths["default"] = default
    templates = {name: path.read_text("utf-8") for name, path in paths.items() if path}
    return templates if len(templates) > 1 else templates["default"]


def _check_special_tokens(base: Any, settings: dict[str, Any], adapter: Location) -> None:
    """Without a vocabulary, a tokenizer's config can stand only for the base model's tokenizer."""
    for key in ("bos_token", "eos_token"):
        if special_token(settings, key) not in (None, getattr(base, key)):
            raise InputError(
                f"{adapter.name} sets its own {key}, but lacks its tokenizer's vocabulary; "
                "add tokenizer.json, or pass a tokenizer as tokenizer="
            )
