"""What a model is given for a row that has a context: one item for each of its targets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from logitpack.errors import InputError
from logitpack.jobs.rows import Request
from logitpack.text.labels import label_pairs
from logitpack.text.preferences import preferences

if TYPE_CHECKING:
    from logitpack.model import Model


def pairs_of(request: Request, model: Model, add_eos: bool | None = None) -> list[Any]:
    """By default only the replies of a preference row get an EOS, as TRL gives them one."""
    tokenizer = model.tokenizer
    is_preference = request.kind == "preference"
    if add_eos is None:
        add_eos = is_preference and getattr(tokenizer, "eos_token", None) is not None
    targets = [with_eos(target, tokenizer) if add_eos else target for target in request.targets]
    if is_preference and not model.is_encoder_decoder:
        return preferences(request.context, *targets)
    return [(request.context, target) for target in targets]


def label_pairs_of(request: Request, model: Model, join: str | None) -> list[tuple[Any, str]]:
    labels = tuple(map(str, request.targets))
    return label_pairs(request.context, labels, join, model.tokenizer, model.is_encoder_decoder)


def with_eos(target: Any, tokenizer: Any) -> Any:
    """As in TRL, text gets one EOS, and a chat's turn has its own marker."""
    if not isinstance(target, str):
        return target
    if (eos := getattr(tokenizer, "eos_token", None)) is None:
        raise InputError("this model has no EOS token; leave out --add-eos")
    return target.removesuffix(eos) + str(eos)
