"""`Model.embed`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from logitpack.api import Frontend
from logitpack.api.images import is_image
from logitpack.api.pool import Pooler, pending_rows
from logitpack.api.preprocess import Encoding, Preprocessor, default_pooling, saved_pooling
from logitpack.arguments import each_request, flag, listed, numbered, one_of
from logitpack.arrays import Floats, Ids
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.call import Pending
from logitpack.engine.request import Request
from logitpack.errors import InputError
from logitpack.text.text_pairs import Tokens

_CALL_IMAGES = 32  # This many images are decoded at a time.


class Embedder:
    """The steps of `embed` for text."""

    def __init__(
        self,
        frontend: Frontend,
        pooling: Any = "auto",
        normalize: Any = False,
        prompt_name: Any = None,
    ) -> None:
        frontend.require("embed")
        self._frontend, family = frontend, frontend.family
        saved = saved_pooling(frontend, to_classify=False)
        self._is_saved = saved is not None
        self.pooling = _chosen(frontend, saved or default_pooling(frontend), pooling, normalize)
        # A plain language model reads text as it does in `score`, with no EOS after it.
        is_plain = frontend.has_lm_head and not family.may_lack_head and not saved
        self._add_eos = frontend.is_encoder or not is_plain
        self._text = Preprocessor(
            frontend, self.pooling, self._is_saved, prompt_name, self._add_eos
        )
        projects = bool(family.projections) and not family.labels  # A classifier's give logits.
        self.pooler = Pooler(frontend, self.pooling, projects, self._text.skipped)

    def tokens(self, items: Sequence[Any], encoding: Encoding) -> list[Tokens]:
        """`encoding` must have been applied to the front end. `request` applies `max_length`."""
        length, is_encoder = encoding.truncate_to, self._frontend.is_encoder
        if length is not None and (encoding.truncation_side or is_encoder):
            return self._text.tokens(items, encoding)
        if length is None or self._is_saved:
            # What does not fit is refused, since losing its start would take its prompt.
            tokens = self._text.tokens(items, Encoding())
            if self._is_saved:
                each_request(self._text.check, tokens)
            sequences = [each.ids for each in tokens]
        else:
            sequences = self._text.ends(items, self._frontend.family.truncation_side)
        return [Tokens(ids if length is None else self._cut(ids, length)) for ids in sequences]

    def request(self, tokens: Tokens) -> Request:
        self._text.check(tokens)
        find_position = self._frontend.family.pooled_position
        return self.pooler.request(tokens, find_position(tokens.ids) if find_position else None)

    def settings(self) -> dict[str, Any]:
        """Stored jobs hold these, so the later keys are there only if they are set."""
        tokenizer, pooling = self._frontend.inputs.tokenizer, self.pooling
        later = {
            "modules": [module.digest for module in pooling.modules],
            "truncate_dim": pooling.truncate_dim,
            "do_lower_case": pooling.do_lower_case,
        }
        return {
            "mode": "+".join(pooling.modes),
            "normalize": pooling.normalize,
            "prompt": self._text.prompt,
            "as_chat": pooling.as_chat,
            "include_prompt": pooling.include_prompt,
            "max_tokens": pooling.max_tokens,
            "add_eos": bool(self._add_eos and tokenizer and tokenizer.own_closing),
            "width": self.pooler.width,
        } | {key: value for key, value in later.items() if value}

    def _cut(self, ids: Ids, length: int) -> Ids:
        """A text that loses tokens on the right still keeps its EOS."""
        if self._frontend.family.truncation_side == "right" and len(ids) > length:
            return np.append(ids[: length - 1], ids[-1])
        return ids[-length:]


def _chosen(frontend: Frontend, own: Pooling, mode: Any, normalize: Any) -> Pooling:
    """The checkpoint's own settings, with the caller's choices in place of two of them."""
    if own.refusal:
        raise InputError(
            f"this checkpoint's embeddings cannot be computed: {own.refusal}; "
            "pool what hidden_states gives, or use sentence-transformers"
        )
    if one_of("pooling", mode, ["auto", "cls", "last", "mean"]) != "auto":
        if frontend.family.pooled_position:
            raise InputError('this model pools in its own way; leave pooling as "auto"')
        if mode == "cls" and not frontend.is_encoder:
            raise InputError(
                "a decoder's first token sees none of the text, so its state would say nothing; "
                'set pooling to "last" or "mean"'
            )
        own = replace(own, modes=(mode,))
    elif own.unsupported:
        raise InputError(
            f"this checkpoint's own pooling cannot be followed: {own.unsupported}; "
            'for other vectors, made without that step, choose a pooling, such as "mean"'
        )
    return replace(own, normalize=flag("normalize", normalize) or own.normalize)


def embed(
    frontend: Frontend,
    inputs: Any,
    pooling: Any,
    normalize: Any,
    prompt_name: Any,
    encoding: Encoding,
) -> Iterator[Pending[Floats]]:
    """Wait for each in turn, and the last has all vectors. Images are decoded a few at a time."""
    frontend = encoding.applied_to(frontend)
    embedder, items = Embedder(frontend, pooling, normalize, prompt_name), listed("inputs", inputs)
    texts = [index for index, item in enumerate(items) if not is_image(item)]
    images = [index for index, item in enumerate(items) if is_image(item)]
    if images:
        frontend.require("embed_images", images[0])
    pooler = embedder.pooler
    vectors = np.empty((len(items), pooler.width), np.float32)
    with numbered(texts):
        tokens = embedder.tokens([items[index] for index in texts], encoding)
        requests = each_request(embedder.request, tokens)
    yield pending_rows(frontend.client, vectors, texts, pooler.batches(requests), pooler.vectors)
    if tower := frontend.image_tower:
        assert tower.image_inputs
        request = partial(tower.image_inputs.request, tower.client.checkpoint.on_host)
        pooler = Pooler(tower, embedder.pooling, projects=True)
        for first in range(0, len(images), _CALL_IMAGES):
            places = images[first : first + _CALL_IMAGES]
            with numbered(places):
                requests = each_request(request, (items[index] for index in places))
            yield pending_rows(tower.client, vectors, places, [requests], pooler.vectors)
