"""`classify` and `embed`: one row of numbers for each input, pooled from its last hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitpack.api.frontend import Frontend
from logitpack.api.images import is_image
from logitpack.arguments import each_request, flag, listed, numbered, one_of
from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.call import Call
from logitpack.engine.client import EngineClient, Message
from logitpack.engine.request import LAST_STATE, Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.families import text_settings
from logitpack.text.chat import Chat, is_chat, parse_chat

# A mean needs every token's state, even of a shared prefix. One call asks for this many numbers.
_CALL_NUMBERS = 2**25
CALL_IMAGES = 32
_CLIP_CHARS = 10_000  # CLIP reads 77 tokens, so truncation need not tokenise more than this.


class Pooler:
    """Turns each request's hidden states into one vector, as soon as they leave the engine."""

    def __init__(
        self, client: EngineClient, pooling: Pooling, projects: bool, skipped: int = 0
    ) -> None:
        """The states that it is given start after `skipped` tokens."""
        self._client, self._pooling, self._projects = client, pooling, projects
        self._skipped = skipped

    def __call__(self, message: Message) -> Message:
        """It runs within the engine's step, so `update_weights` cannot come between the two."""
        return list(map(self._pooled, message)) if isinstance(message, list) else message

    def _pooled(self, output: RequestOutput) -> RequestOutput:
        if output.error:
            return output
        states = output.values.hidden_states[:, 0].astype(np.float64)  # [positions, width]
        weights = None
        if self._pooling.mode == "weightedmean":
            weights = np.arange(1, len(states) + 1) + self._skipped
        vector = np.average(states, 0, weights)
        if self._projects:
            vector = np.einsum("oi,i", self._client.checkpoint.projection, vector)
        if self._pooling.normalize:
            vector /= max(np.linalg.norm(vector), 1e-12)
        return output._replace(values=TokenOutputs(hidden_states=vector.astype(np.float32)))


class Embedder:
    """The steps of `embed` for text, which the server also takes."""

    def __init__(
        self,
        frontend: Frontend,
        pooling: Any = "auto",
        normalize: Any = False,
        prompt_name: Any = None,
    ) -> None:
        if frontend.decoder_start is not None:
            raise InputError("embed needs a model without an encoder; use hidden_states")
        self._frontend, self._prompt_name = frontend, prompt_name
        self._is_clip = frontend.family.vision is not None
        self.pooling = _chosen_pooling(frontend, pooling, normalize)
        self.prompt = _chosen_prompt(self.pooling, prompt_name)
        self.max_length = min(frontend.max_length, self.pooling.max_tokens or frontend.max_length)
        # A plain language model reads text as it does in `score`, with no EOS after it.
        self.closes = (
            frontend.pooling is not None
            or frontend.family.may_lack_head
            or not frontend.client.checkpoint.has_lm_head
        )
        projection = frontend.family.projection if self._is_clip else None
        self.width = projection.outputs if projection else frontend.architecture.output_width
        self._skipped = self._skipped_tokens()
        self.pooler = Pooler(frontend.client, self.pooling, self._is_clip, self._skipped)

    def ids(self, items: Sequence[Any], truncate: bool = False) -> list[Ids]:
        """The caller applies `max_length` to them, by refusing or with `cut`.

        A checkpoint with settings for embedding is the exception: what does not fit is refused
        here, even with `truncate`, since a cut would take its prompt and its template.
        """
        inputs, items = self._frontend.inputs, each_request(self._prompted, items)
        if self._frontend.pooling is not None:
            return each_request(self.checked, inputs.wholes(items, self.closes))
        if truncate and self._is_clip:
            items = [each[:_CLIP_CHARS] if isinstance(each, str) else each for each in items]
            return replace(inputs, max_length=4 * _CLIP_CHARS).wholes(items, self.closes)
        return inputs.wholes(items, self.closes, truncate)

    def checked(self, ids: Ids) -> Ids:
        if len(ids) <= self._skipped:
            raise InputError(
                "it adds no token to the prompt, which this checkpoint leaves out of its pooling; "
                "give a longer text"
            )
        if self.pooling.max_tokens and len(ids) > self.pooling.max_tokens:
            raise InputError(
                f"it has {len(ids)} tokens, but the checkpoint's max_seq_length is "
                f"{self.pooling.max_tokens}; shorten or split it"
            )
        return _fitting(ids, self._frontend)

    def cut(self, ids: Ids) -> Ids:
        """A text that is too long keeps its end. For CLIP it keeps its start, and its EOS."""
        if self._is_clip and len(ids) > self.max_length:
            return np.append(ids[: self.max_length - 1], ids[-1])
        return ids[-self.max_length :]

    def batches(self, sequences: Sequence[Ids]) -> Iterator[tuple[int, list[Request]]]:
        """The requests of each call to the engine, with the index of the first."""
        first, size, requests = 0, 0, []
        for index, ids in enumerate(sequences):
            if self._is_clip:
                token = self._frontend.family.pooled_token
                ids = ids[: (ids if token is None else ids == token).argmax() + 1]
            wanted = 1 if self.pooling.mode == "last" else len(ids) - self._skipped
            requests.append(Request(ids, NO_IDS, LAST_STATE, wanted))
            size += wanted * self.width
            if size >= _CALL_NUMBERS or index == len(sequences) - 1:
                yield first, requests
                first, size, requests = index + 1, 0, []

    def _prompted(self, item: Any) -> Any:
        """The input as sentence-transformers gives it to the tokenizer."""
        prompt, as_chat = self.prompt, self.pooling.as_chat
        if isinstance(item, str):
            if not as_chat:
                return prompt + item
            item = [{"role": "user", "content": item}]
        if not prompt:
            return item
        if not is_chat(item):
            if self._prompt_name is not None or self._skipped:
                raise InputError(
                    "it is not text, so the prompt cannot go before it; give text, or give ids "
                    "that hold the prompt and choose no prompt"
                )
            return item
        if not as_chat:
            raise InputError("it is a chat, but this checkpoint's prompt is for text; give text")
        return Chat([{"role": "system", "content": prompt}]) + parse_chat(item)

    def _skipped_tokens(self) -> int:
        """How many tokens at the start are not pooled, as sentence-transformers counts them."""
        if self.pooling.include_prompt or self.pooling.as_chat or not self.prompt:
            return 0
        inputs = self._frontend.inputs
        (ids,) = inputs.wholes([self.prompt], self.closes)
        assert inputs.tokenizer
        if ids[-1] in inputs.tokenizer.hf.all_special_ids:
            return len(ids) - 1
        return len(ids)


def _chosen_pooling(frontend: Frontend, mode: Any, normalize: Any) -> Pooling:
    """The checkpoint's own settings, with the caller's choices in place of two of them."""
    own = frontend.pooling or Pooling()
    if own.refusal:
        raise InputError(
            f"this checkpoint's embeddings cannot be computed: {own.refusal}; "
            "pool what hidden_states gives, or use sentence-transformers"
        )
    if one_of("pooling", mode, ["auto", "last", "mean"]) != "auto":
        if frontend.family.vision:
            raise InputError('CLIP pools in its own way; leave pooling as "auto"')
        own = replace(own, mode=mode)
    elif own.unsupported:
        raise InputError(
            f"this checkpoint's own pooling cannot be followed: {own.unsupported}; "
            'for other vectors, made without that step, set pooling to "last" or "mean"'
        )
    return replace(own, normalize=flag("normalize", normalize) or own.normalize)


def _chosen_prompt(pooling: Pooling, name: Any) -> str:
    if name is None:
        return pooling.default_prompt
    if not pooling.prompts:
        raise InputError(
            f"this checkpoint has no prompt named {name!r:.60}, since only sentence-transformers' "
            "folders name prompts; leave the name out, and write the prompt before each text"
        )
    return pooling.prompts[one_of("prompt_name", name, list(pooling.prompts))]


def embed(
    frontend: Frontend, inputs: Any, pooling: Any, normalize: Any, prompt_name: Any
) -> Floats:
    embedder, items = Embedder(frontend, pooling, normalize, prompt_name), listed("inputs", inputs)
    texts = [index for index, item in enumerate(items) if not is_image(item)]
    images = [index for index, item in enumerate(items) if is_image(item)]
    if images and frontend.images is None:
        raise InputError("it is an image, which only CLIP embeds, when `load` loads it", images[0])
    vectors = np.empty((len(items), embedder.width), np.float32)
    with numbered(texts):
        sequences = embedder.ids([items[index] for index in texts])
        each_request(embedder.checked, sequences)
    for first, requests in embedder.batches(sequences):
        call = Call(frontend.client, requests, transform=embedder.pooler)
        _fill(vectors, texts[first : first + len(requests)], call)
    for first in range(0, len(images), CALL_IMAGES):
        assert frontend.images
        places, client = images[first : first + CALL_IMAGES], frontend.images.client
        with numbered(places):
            requests = each_request(frontend.images.request, (items[index] for index in places))
        pooler = Pooler(client, embedder.pooling, projects=True)
        _fill(vectors, places, Call(client, requests, transform=pooler))
    return vectors


def classify(frontend: Frontend, inputs: Any) -> Floats:
    if not frontend.family.labels:
        raise InputError(
            "classify needs a checkpoint that was saved as a ...ForSequenceClassification; "
            "with a language model, score each label as a continuation"
        )
    client = frontend.client
    config = client.origin.config
    padding = text_settings(config.get("text_config") or config).get("pad_token_id")
    sequences = frontend.inputs.wholes(listed("inputs", inputs), closes=True)
    requests = []
    for ids in each_request(lambda ids: _fitting(ids, frontend), sequences):
        # transformers reads the last token that is not padding, or else the first token.
        last = int(np.flatnonzero(ids != padding).max(initial=0))
        requests.append(Request(ids[: last + 1], NO_IDS, LAST_STATE))
    logits = np.empty((len(requests), len(frontend.family.labels)), np.float32)
    call = Call(client, requests, transform=Pooler(client, Pooling(), projects=True))
    _fill(logits, range(len(requests)), call)
    return logits


def _fill(rows: Floats, places: Sequence[int], call: Call) -> None:
    with call:
        for output in call.outputs(places.__getitem__):
            rows[places[output.request]] = output.values.hidden_states


def _fitting(ids: Ids, frontend: Frontend) -> Ids:
    limit = frontend.max_length
    if len(ids) <= limit:
        return ids
    if limit == frontend.architecture.max_positions:
        cause = f"max_length is {limit}, all the model's positions; shorten or split it"
    else:
        cause = f"max_length is {limit}; shorten it, or load the model with a larger max_length"
    raise InputError(f"it has {len(ids)} tokens, but {cause}")
