"""Changes the weights of a loaded model: updates, and taking its adapter off."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from logitpack.api import Frontend
from logitpack.api.preprocess import default_pooling
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.lora import checked_config, required, split_adapter
from logitpack.checkpoints.memory import snapshot
from logitpack.checkpoints.origin import IN_MEMORY, Digest, Origin
from logitpack.checkpoints.pooling import Pooling, read_folder
from logitpack.checkpoints.saved import (
    SavedAdapter,
    SavedModel,
    adapted_config,
    is_gguf,
    is_only_adapter,
    read_adapter,
    read_model,
    with_trained_padding,
)
from logitpack.checkpoints.tokenizer import check_same_tokenizer
from logitpack.engine.client import EngineClient, ModelWeights
from logitpack.errors import InputError
from logitpack.families import Family, describe
from logitpack.options import Name

Change = Callable[[ModelWeights], ModelWeights]


def update(frontend: Frontend, source: Any, revision: str | None, lora_config: Any) -> None:
    """`source` is a state dict, a folder or a hub id."""
    if isinstance(source, str | os.PathLike):
        if lora_config is not None:
            raise InputError("a saved adapter has its own config; leave out lora_config=")
        change = _from_files(frontend, source, revision)
    elif revision is not None:
        raise InputError("revision= goes with a hub id, not a state dict; leave it out")
    else:
        change = _from_memory(source, lora_config)
    frontend.client.update_weights(lambda old: change(_outside_block(old)))


def remove_adapter(client: EngineClient) -> None:
    def remove(old: ModelWeights) -> ModelWeights:
        checkpoint, changed = _with_adapter(_outside_block(old)).checkpoint.disabled(for_good=True)
        return ModelWeights(checkpoint, old.origin.with_adapter(None), changed)

    client.update_weights(remove)


@contextmanager
def adapter_disabled(client: EngineClient) -> Iterator[None]:
    """Blocks may nest or overlap. The first takes the adapter off, and the last puts it back."""
    block = object()

    def disable(old: ModelWeights) -> ModelWeights:
        origin = replace(old.origin, disabled_by=old.origin.disabled_by | {block})
        if old.origin.disabled_by:
            return old._replace(origin=origin)
        checkpoint, changed = _with_adapter(old).checkpoint.disabled(for_good=False)
        return ModelWeights(checkpoint, origin, changed)

    def enable(old: ModelWeights) -> ModelWeights:
        origin = replace(old.origin, disabled_by=old.origin.disabled_by - {block})
        if origin.disabled_by:
            return old._replace(origin=origin)
        checkpoint, changed = old.checkpoint.enabled()
        return ModelWeights(checkpoint, origin, changed)

    def leave() -> None:
        if block in client.origin.disabled_by and not client.is_closed:
            client.update_weights(enable)

    try:
        client.update_weights(disable)
        yield
    finally:
        try:
            leave()
        except KeyboardInterrupt:  # Ctrl-C must not leave the base model in the adapter's place.
            leave()
            raise


def _from_memory(state_dict: Any, lora_config: Any) -> Change:
    given = None if lora_config is None else checked_config(lora_config)
    tensors = snapshot(state_dict)

    def change(old: ModelWeights) -> ModelWeights:
        config = old.checkpoint.lora_config if given is None else given
        base, adapter = split_adapter(tensors, config)
        if given is not None:
            adapter = required(adapter)
        checkpoint, changed = old.checkpoint.updated(base, adapter)
        origin = old.origin.changed() if base else old.origin
        if adapter is not None:
            origin = _readapted(origin, checkpoint, IN_MEMORY)
        elif not checkpoint.has_adapter:
            origin = origin.with_adapter(None)
        return ModelWeights(checkpoint, origin, changed)

    return change


def _from_files(frontend: Frontend, name: Name, revision: str | None) -> Change:
    client, tokenizer = frontend.client, frontend.inputs.tokenizer and frontend.inputs.tokenizer.hf
    origin = client.origin

    def read(location: Location) -> SavedAdapter:
        if tokenizer is not None and not origin.tokenizer_given:
            check_same_tokenizer(tokenizer, location)
        adapter = read_adapter(location)
        is_classifier = bool(describe(origin.config).labels)
        if (
            is_classifier
            and with_trained_padding(origin.config, adapter, tokenizer) != origin.config
        ):
            raise InputError(
                f"{location.name} was trained with another padding token than the loaded model "
                "has, which moves the token that its head reads; give it to logitpack.load"
            )
        return adapter

    if not is_gguf(name):
        location = Location(name, revision, None, origin.hub)
        location.find("config.json")  # It comes first, so that a failure to fetch names it.
        _check_same_pooling(frontend, location, origin.config)
        if is_only_adapter(location):
            return _adapter_alone(read(location))
        revision = location.revision
    saved = SavedModel(name, revision, origin.hub, marker=None)
    adapter = read(saved.adapter) if saved.adapter else None
    lora = adapter.lora if adapter else None
    config = saved.config or origin.config
    base_family, family = describe(config), describe(adapted_config(config, adapter))
    _check_same_model(describe(origin.config), family, saved.location)
    weights = read_model(saved, base_family, family)
    whole = Checkpoint.from_base_model(family, None, weights.tensors, base_family, lora)
    if client.checkpoint.has_lm_head and not whole.has_lm_head:
        raise InputError(f"{saved.location.name} has no language-model head; use logitpack.load")

    def change(old: ModelWeights) -> ModelWeights:
        checkpoint, changed = old.checkpoint.updated(whole.tensors(), lora)
        checkpoint.adapter_only = whole.adapter_only
        origin = replace(old.origin, weight_digests=weights.weight_digests).with_adapter(None)
        if adapter:
            origin = origin.with_adapter(adapter.location.name, adapter.weight_digests)
        return ModelWeights(checkpoint, origin, changed)

    return change


def _adapter_alone(adapter: SavedAdapter) -> Change:
    def change(old: ModelWeights) -> ModelWeights:
        checkpoint, changed = old.checkpoint.updated({}, adapter.lora)
        origin = _readapted(old.origin, checkpoint, adapter.location.name, adapter.weight_digests)
        return ModelWeights(checkpoint, origin, changed)

    return change


def _readapted(
    origin: Origin, checkpoint: Checkpoint, name: str, digests: tuple[Digest, ...] = ()
) -> Origin:
    if checkpoint.keeps_earlier_adapter:
        origin = origin.with_digests(*origin.adapter_digests)
    return origin.with_adapter(name, digests)


def _check_same_model(ours: Family, theirs: Family, location: Location) -> None:
    # Neither size changes a result by itself, and the tensors' shapes are checked for both.
    differing = [
        field
        for field, value in vars(theirs.architecture).items()
        if field not in ("vocab", "max_positions") and value != getattr(ours.architecture, field)
    ]
    if theirs.labels != ours.labels:
        differing.append("labels")
    if differing:
        raise InputError(
            f"the config.json of {location.name} describes another model (its "
            f"{', '.join(differing)} differ), so new weights are not enough; use logitpack.load"
        )


def _check_same_pooling(frontend: Frontend, location: Location, config: dict[str, Any]) -> None:
    """A folder's weights were trained for its own settings, but an update does not swap those."""

    def steps(each: Pooling) -> dict[str, Any]:
        prompts = {name: text for name, text in each.prompts.items() if text}
        return {
            "dense layers": [module.digest for module in each.modules],
            "pooling settings": (each.modes, each.normalize, each.truncate_dim, each.score_tokens),
            "prompts": (prompts, each.default_prompt, each.include_prompt or not prompts),
        }

    if not (theirs := read_folder(location, config)):
        return
    plain = Pooling(modes=()) if theirs.is_cross_encoder else default_pooling(frontend)
    ours = steps(frontend.pooling or plain)
    for name, step in steps(theirs).items():
        if step != ours[name]:
            raise InputError(
                f"{location.name} has other {name} than the loaded model, and an update cannot "
                "swap those; use logitpack.load"
            )


def _outside_block(weights: ModelWeights) -> ModelWeights:
    if weights.origin.disabled_by:
        raise InputError(
            "the weights cannot change while the adapter is disabled; "
            "do it after the block of disable_adapter"
        )
    return weights


def _with_adapter(weights: ModelWeights) -> ModelWeights:
    """Doing nothing would pass off a model with a merged adapter as its own base."""
    if weights.origin.adapter is None:
        raise InputError(
            "this model has no adapter to take off, and one that was merged into the weights "
            "cannot be; load the base model with adapter=, or give update_weights the LoRA weights"
        )
    return weights
