"""Refuses token ids that an encoder would misread, since ids carry no mask and no token types."""

from typing import Any

from logitpack.api import Frontend
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text.chat import is_chat
from logitpack.text.pairs import Preference
from logitpack.text.text_pairs import is_text_pair


def is_ids(item: Any) -> bool:
    return not (isinstance(item, str | Preference) or is_chat(item) or is_text_pair(item))


def check_item(frontend: Frontend, item: Any) -> None:
    """For the methods that take neither `attention_mask` nor `token_type_ids`."""
    if frontend.is_encoder and is_ids(item):
        ids = frontend.inputs.ids(item)
        _check_unpadded(frontend, ids)
        check_not_a_pair(frontend, ids, "give classify the two texts, as (first, second)")


def check_not_a_pair(frontend: Frontend, ids: Ids, remedy: str) -> None:
    tokenizer = frontend.inputs.tokenizer
    if tokenizer and frontend.architecture.token_types > 1:
        template = tokenizer.pair_template
        if template.types is not None and template.matches(ids):
            raise InputError(
                "its ids are those of a pair of texts, but ids do not hold the token types that "
                f"this model reads; {remedy}"
            )


def _check_unpadded(frontend: Frontend, ids: Ids) -> None:
    if not (tokenizer := frontend.inputs.tokenizer):
        return
    hf = tokenizer.hf
    padding = hf.pad_token_id
    # A tokenizer may pad with a token that also opens or closes a text, and then one is no padding.
    has_role = padding in (hf.bos_token_id, hf.eos_token_id, hf.cls_token_id, hf.sep_token_id)
    run = [padding] * (2 if has_role else 1)
    if run in (ids[: len(run)].tolist(), ids[-len(run) :].tolist()):
        raise InputError(
            f"its ids are padded with token {padding}, which an encoder would read as part of the "
            "text; give the text itself, or ids with no padding"
        )
