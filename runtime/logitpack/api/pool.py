"""`classify` and `embed`, which pool an input's hidden states into one row, and `encode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from logitpack.api import Frontend
from logitpack.api.images import is_image
from logitpack.arguments import each_request, flag, integer, listed, numbered, one_of
from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.call import Call, Pending
from logitpack.engine.client import EngineClient
from logitpack.engine.request import LAST_STATE, Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.text.chat import Chat, is_chat, parse_chat
from logitpack.text.inputs import Side
from logitpack.text.offsets import common_prefix

# A mean needs every token's state, even of a shared prefix. One batch asks for this many numbers.
_BATCH_NUMBERS = 2**25
_CALL_IMAGES = 32  # This many images are decoded at a time.


@dataclass(frozen=True)
class Encoding:
    """The options of `Model.encode`."""

    truncate_to: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None

    def applied_to(self, frontend: Frontend) -> Frontend:
        """It also checks them."""
        inputs = frontend.inputs
        if self.truncation_side is not None:
            one_of("truncation_side", self.truncation_side, ["left", "right"])
        if self.add_special_tokens is not None:
            adds = flag("add_special_tokens", self.add_special_tokens)
            inputs = replace(inputs, add_special_tokens=adds)
        if self.truncate_to is not None:
            # `Inputs` keeps one token more than its `max_length`.
            length = integer("truncate_to", self.truncate_to, 1) - 1
            inputs = replace(inputs, max_length=max(length, frontend.max_length))
        return frontend if inputs is frontend.inputs else replace(frontend, inputs=inputs)


class Pooler:
    """Turns each request's hidden states into one vector, as soon as they leave the engine."""

    def __init__(
        self, client: EngineClient, pooling: Pooling, projects: bool, skipped: int = 0
    ) -> None:
        """The states that it is given start after `skipped` tokens."""
        self.client, self._pooling, self._projects = client, pooling, projects
        self._skipped = skipped

    def __call__(self, output: RequestOutput) -> RequestOutput:
        states = output.values.hidden_states[:, 0].astype(np.float64)  # [positions, width]
        weights = None
        if self._pooling.mode == "weightedmean":
            weights = np.arange(1, len(states) + 1) + self._skipped
        vector = np.average(states, 0, weights)
        if self._projects:
            vector = self.client.checkpoint.project(vector)
        if self._pooling.normalize:
            vector /= max(np.linalg.norm(vector), 1e-12)
        return output._replace(values=TokenOutputs(hidden_states=vector.astype(np.float32)))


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
        self._frontend, self._prompt_name = frontend, prompt_name
        self._family = family = frontend.family
        self.pooling = _chosen_pooling(frontend, pooling, normalize)
        self.prompt = _chosen_prompt(self.pooling, prompt_name)
        # A plain language model reads text as it does in `score`, with no EOS after it.
        is_plain = frontend.has_lm_head and not family.may_lack_head and frontend.pooling is None
        self.add_eos = not is_plain
        projection = None if family.labels else next(reversed(family.projections), None)
        self.width = projection.outputs if projection else frontend.architecture.output_width
        self._skipped = self._skipped_tokens()
        self.pooler = Pooler(frontend.client, self.pooling, projection is not None, self._skipped)

    def ids(self, items: Sequence[Any], truncate: bool = False) -> list[Ids]:
        """The caller applies `max_length` to them, by refusing or by cutting.

        A checkpoint with settings for embedding is the exception: what does not fit is refused
        here, even with `truncate`, since a cut would take its prompt and its template.
        """
        inputs, items = self._frontend.inputs, each_request(self._prompted, items)
        if self._frontend.pooling is not None:
            return each_request(self.checked, inputs.finished_texts(items, self.add_eos))
        if truncate:
            inputs = replace(inputs, truncation_side=self._family.truncation_side)
        return inputs.finished_texts(items, self.add_eos, truncate)

    def encode(self, items: Sequence[Any], encoding: Encoding) -> list[Ids]:
        """`encoding` must have been applied to the front end."""
        length, side = encoding.truncate_to, encoding.truncation_side
        if length is None:
            return self.ids(items)
        if side is None:
            return [self.cut(ids, length) for ids in self.ids(items, truncate=True)]
        return self._truncated(items, length, side)

    def _truncated(self, items: Sequence[Any], length: int, side: Side) -> list[Ids]:
        """As sentence-transformers cuts inputs: to the checkpoint's own limit, if that is lower."""
        length = min(length, self.pooling.max_tokens or length)
        inputs, items = self._frontend.inputs, each_request(self._prompted, items)
        sequences = inputs.truncated(items, length, side, prompt=False, add_eos=self.add_eos)
        if self.pooling.as_chat and side == "right":
            for item, ids in zip(items, sequences, strict=True):
                if len(ids) == length and is_chat(item):  # The pooling reads the template's end.
                    end = self._template_end(parse_chat(item))[-length:]
                    ids[length - len(end) :] = end
        return sequences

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
        return _checked_length(ids, self._frontend)

    def cut(self, ids: Ids, length: int) -> Ids:
        """A text that loses tokens on the right still keeps its EOS."""
        if self._family.truncation_side == "right" and len(ids) > length:
            return np.append(ids[: length - 1], ids[-1])
        return ids[-length:]

    def settings(self) -> dict[str, Any]:
        tokenizer = self._frontend.inputs.tokenizer
        return {
            "mode": self.pooling.mode,
            "normalize": self.pooling.normalize,
            "prompt": self.prompt,
            "as_chat": self.pooling.as_chat,
            "include_prompt": self.pooling.include_prompt,
            "max_tokens": self.pooling.max_tokens,
            "add_eos": bool(self.add_eos and tokenizer and tokenizer.own_closing),
            "width": self.width,
        }

    def batches(self, sequences: Sequence[Ids]) -> list[list[Request]]:
        batches, size = [list[Request]()], 0
        for ids in sequences:
            if size >= _BATCH_NUMBERS:
                batches.append([])
                size = 0
            if self._family.pooled_position:
                ids = ids[: self._family.pooled_position(ids) + 1]
            wanted = 1 if self.pooling.mode == "last" else len(ids) - self._skipped
            batches[-1].append(Request(ids, NO_IDS, LAST_STATE, wanted, salt=self._frontend.salt))
            size += wanted * self.width
        return batches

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
        chat = parse_chat(item)
        return replace(chat, messages=[{"role": "system", "content": prompt}, *chat.messages])

    def _template_end(self, chat: Chat) -> Ids:
        """The ids that follow the last message's content, whatever that is."""
        last = chat.messages[-1]
        blank = [message | {"content": "a"} for message in chat.messages[:-1]]
        chats = [replace(chat, messages=[*blank, last | {"content": each}]) for each in "a0"]
        one, other = self._frontend.inputs.finished_texts(list(chats), self.add_eos, truncate=True)
        return one[len(one) - common_prefix(one[::-1].tolist(), other[::-1].tolist()) :]

    def _skipped_tokens(self) -> int:
        """How many tokens at the start are not pooled, as sentence-transformers counts them."""
        if self.pooling.include_prompt or self.pooling.as_chat or not self.prompt:
            return 0
        inputs = self._frontend.inputs
        (ids,) = inputs.finished_texts([self.prompt], self.add_eos)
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
        if frontend.family.pooled_position:
            raise InputError('this model pools in its own way; leave pooling as "auto"')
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
    vectors = np.empty((len(items), embedder.width), np.float32)
    with numbered(texts):
        sequences = embedder.encode([items[index] for index in texts], encoding)
        each_request(embedder.checked, sequences)
    yield _pending_rows(vectors, texts, embedder.pooler, *embedder.batches(sequences))
    if tower := frontend.image_tower:
        assert tower.image_inputs
        request = partial(tower.image_inputs.request, tower.client.checkpoint.on_host)
        pooler = Pooler(tower.client, embedder.pooling, projects=True)
        for first in range(0, len(images), _CALL_IMAGES):
            places = images[first : first + _CALL_IMAGES]
            with numbered(places):
                requests = each_request(request, (items[index] for index in places))
            yield _pending_rows(vectors, places, pooler, requests)


def classify(frontend: Frontend, inputs: Any) -> Floats:
    frontend.require("classify")
    client = frontend.client
    padding = _padding_id(client.origin.config)
    sequences = frontend.inputs.finished_texts(listed("inputs", inputs), add_eos=True)
    requests = []
    for ids in each_request(lambda ids: _checked_length(ids, frontend), sequences):
        # transformers reads the last token that is not padding, or else the first token.
        last = int(np.flatnonzero(ids != padding).max(initial=0))
        requests.append(Request(ids[: last + 1], NO_IDS, LAST_STATE, salt=frontend.salt))
    logits = np.empty((len(requests), len(frontend.family.labels)), np.float32)
    pooler = Pooler(client, Pooling(), projects=True)
    return _pending_rows(logits, range(len(requests)), pooler, requests).wait()


def _padding_id(config: dict[str, Any]) -> Any:
    """A saved config may leave out the id if it is its family's default, as Gemma's 0 is."""
    text = config.get("text_config") or config
    if "pad_token_id" in text:
        return text["pad_token_id"]
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    defaults = transformers.CONFIG_MAPPING[config["model_type"]]().get_text_config()
    return getattr(defaults, "pad_token_id", None)


def _pending_rows(
    rows: Floats, places: Sequence[int], pooler: Pooler, *batches: Sequence[Request]
) -> Pending[Floats]:
    def add(output: RequestOutput) -> None:
        rows[places[output.request]] = output.values.hidden_states

    call = Call(pooler.client, *batches, input_of=places.__getitem__, transform=pooler)
    return Pending(call, add, lambda: rows)


def _checked_length(ids: Ids, frontend: Frontend) -> Ids:
    limit = frontend.max_length
    if len(ids) <= limit:
        return ids
    if limit == frontend.architecture.max_positions:
        cause = f"max_length is {limit}, all the model's positions; shorten or split it"
    else:
        cause = f"max_length is {limit}; shorten it, or load the model with a larger max_length"
    raise InputError(f"it has {len(ids)} tokens, but {cause}")


def encode(frontend: Frontend, given: Any, task: Any, encoding: Encoding) -> list[Ids]:
    items, frontend = listed("inputs", given), encoding.applied_to(frontend)
    length, side, inputs = encoding.truncate_to, encoding.truncation_side, frontend.inputs
    if one_of("task", task, ["generate", "embed"]) == "embed":
        return Embedder(frontend).encode(items, encoding)
    if length is None:
        return inputs.prompts(items, truncate=False)
    if side is None:
        return [ids[-length:] for ids in inputs.prompts(items)]
    return inputs.truncated(items, length, side, prompt=True)
