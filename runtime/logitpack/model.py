"""A loaded model."""

import copy
import operator
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any, Literal, Self, overload

import numpy as np
from torch import Tensor

from logitpack.api import (
    Frontend,
    LogprobOptions,
    choose,
    generate,
    logits,
    pool,
    score,
    surprisal,
    weights,
)
from logitpack.api.compare import compare_frontends
from logitpack.api.generate import Stream
from logitpack.arguments import flag
from logitpack.arrays import Floats, Ids
from logitpack.errors import InputError
from logitpack.options import SamplingParams, keywords_of
from logitpack.results import (
    Choice,
    Comparison,
    Generation,
    GenerationChunk,
    Score,
    Stats,
    Status,
    Surprisal,
)
from logitpack.text.inputs import Input
from logitpack.threads import size_of, sized_work

Batch = Tensor | np.ndarray


class Model:
    """Made by `load` or `from_transformers`. Calls from several threads share forwards.

    An input is text, a chat or token ids. Ids are used as given, and text gets a BOS if the
    tokenizer adds one. Results come in the order asked. If `on_result` is given, it is called with
    each result's index and the result, as soon as that one is ready.
    """

    def __init__(self, frontend: Frontend, info: Mapping[str, Any]) -> None:
        self._frontend, self._client, self._info = frontend, frontend.client, info
        self.tokenizer: Any = frontend.inputs.tokenizer and frontend.inputs.tokenizer.hf
        self.backend: str = info["backend"]
        self.max_length = frontend.max_length
        self.vocab_size = frontend.architecture.vocab
        self.is_encoder_decoder = frontend.is_encoder_decoder

    @property
    def stats(self) -> Stats:
        """Running totals of forwards and tokens."""
        return reduce(operator.add, (client.stats for client in self._frontend.clients))

    @property
    def status(self) -> Status:
        """Whether the model can still run, and how much work it has. This never waits."""
        return reduce(operator.add, (client.status for client in self._frontend.clients))

    @property
    def labels(self) -> list[str] | None:
        """A classifier's name for each column that `classify` gives. Other models have None."""
        return list(self._frontend.family.labels) or None

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.json."""
        return copy.deepcopy(self._client.origin.config)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The contents of generation_config.json, of which `generate` applies only the EOS ids."""
        return copy.deepcopy(self._client.origin.generation_config)

    @property
    def info(self) -> dict[str, Any]:
        """What was loaded and how it runs, fit for JSON."""
        return copy.deepcopy({**self._info, "adapter": self._client.origin.applied_adapter})

    @overload
    def logits(self, inputs: Batch, **options: Any) -> Tensor: ...
    @overload
    def logits(self, inputs: Iterable[Input], **options: Any) -> list[Tensor]: ...
    def logits(  # type: ignore[misc]
        self,
        inputs: Batch | Iterable[Input],
        *,
        attention_mask: Batch | None = None,
        positions: Literal["all", "last"] = "all",
        decoder_input_ids: Batch | Iterable[Sequence[int]] | None = None,
    ) -> Tensor | list[Tensor]:
        """Float32 logits on the CPU. Row i predicts token i + 1.

        A tensor [batch, length] gives [batch, length, vocabulary], with zeros at padded positions.
        A list gives a list of [length, vocabulary]. `positions="last"` drops the length axis.
        """
        asked = logits.ForwardArguments(inputs, attention_mask, positions, decoder_input_ids)
        return logits.logits(self._frontend, asked)

    @overload
    def hidden_states(self, inputs: Batch, **options: Any) -> Tensor: ...
    @overload
    def hidden_states(self, inputs: Iterable[Input], **options: Any) -> list[Tensor]: ...
    def hidden_states(  # type: ignore[misc]
        self,
        inputs: Batch | Iterable[Input],
        *,
        attention_mask: Batch | None = None,
        positions: Literal["all", "last"] = "all",
        layers: Sequence[int] | None = None,
        decoder_input_ids: Batch | Iterable[Sequence[int]] | None = None,
    ) -> Tensor | list[Tensor]:
        """The last layer after the final norm, in the forms of `logits`.

        `layers` adds an axis before length. As in transformers, 0 is the embedding and -1 the last.
        """
        asked = logits.ForwardArguments(inputs, attention_mask, positions, decoder_input_ids)
        return logits.hidden_states(self._frontend, asked, layers)

    def score(
        self,
        pairs: Iterable[tuple[Input, Input]],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        on_result: Callable[[int, Score], object] | None = None,
    ) -> list[Score]:
        """The log-probability of each continuation after its context.

        A pair of more than `max_length + 1` tokens loses the start of its context. It is refused
        instead if that is a chat, or if the default `max_length` is less than the model can read.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy)
        return score.score(self._frontend, pairs, options, on_result).wait()

    async def score_async(
        self,
        pairs: Iterable[tuple[Input, Input]],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
    ) -> list[Score]:
        """`score` for an event loop. Cancelling it aborts its work."""
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy)
        start = partial(score.score, self._frontend, pairs, options, None)
        return await (await sized_work(size_of(pairs), start)).wait_async()

    def score_documents(
        self,
        texts: Iterable[Input],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        bos_per_window: bool = False,
        on_result: Callable[[int, Score], object] | None = None,
    ) -> list[Score]:
        """Score every token of texts of any length once, or the assistant's turns of chats."""
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy)
        flag("bos_per_window", bos_per_window)
        return score.score_documents(
            self._frontend, texts, options, on_result, bos_per_window=bos_per_window
        )

    def choose(
        self,
        prompts: Iterable[Input],
        labels: Sequence[str] | Sequence[Sequence[str]],
        *,
        join: str | None = None,
        top_logprobs: int | None = None,
        entropy: bool = False,
        on_result: Callable[[int, Choice], object] | None = None,
    ) -> list[Choice]:
        """The likeliest label after each prompt. `labels` is one list, or one for each prompt.

        `join` goes between a text and every label. By default it is a space if the text ends a word
        or a sentence. After a chat, a label stands where the content of the reply would.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy)
        return choose.choose(self._frontend, prompts, labels, join, options, on_result)

    def surprisal(
        self, sentences: Iterable[str | Sequence[str]], *, bow_correction: bool = False
    ) -> list[Surprisal]:
        """The surprisal of each word of a text, or of each region where a list of them is given.

        Regions may be empty, and are joined by spaces except where writing has none, as before a
        comma. `bow_correction` charges the end of each word to that word, as in minicons.
        """
        flag("bow_correction", bow_correction)
        return surprisal.surprisal(self._frontend, sentences, bow_correction)

    def classify(self, inputs: Iterable[Input]) -> Floats:
        """Float32 [inputs, labels]: the logits of a classifier or a reward model.

        As in transformers, they are read at the last token that is not the config's padding.
        """
        return pool.classify(self._frontend, inputs)

    def embed(
        self,
        inputs: Iterable[Any],
        pooling: str = "auto",
        normalize: bool = False,
        *,
        prompt_name: str | None = None,
    ) -> Floats:
        """Float32 [inputs, width]: a vector for each input.

        "auto" is the checkpoint's own pooling, and without one is "last", the last token's state.
        "mean" averages all tokens. `normalize` scales to length 1, as the checkpoint may do anyway.
        `prompt_name` picks one of the checkpoint's prompts, as in sentence-transformers' `encode`.
        CLIP also takes images: PIL's, a `Path`, or a file's bytes.
        """
        for part in pool.embed(self._frontend, inputs, pooling, normalize, prompt_name):
            vectors = part.wait()
        return vectors

    async def embed_async(
        self,
        inputs: Iterable[Any],
        pooling: str = "auto",
        normalize: bool = False,
        *,
        prompt_name: str | None = None,
    ) -> Floats:
        """`embed` for an event loop. Cancelling it aborts its work."""
        parts = pool.embed(self._frontend, inputs, pooling, normalize, prompt_name)
        size = size_of(inputs)
        while part := await sized_work(size, lambda: next(parts, None)):
            vectors = await part.wait_async()
        return vectors

    def embedding_settings(
        self, pooling: str = "auto", normalize: bool = False, *, prompt_name: str | None = None
    ) -> dict[str, Any]:
        """What `embed` would do with these options, and its vectors' `width`, fit for JSON."""
        return pool.Embedder(self._frontend, pooling, normalize, prompt_name).settings()

    def encode(
        self,
        inputs: Iterable[Input],
        task: Literal["generate", "embed"] = "generate",
        *,
        truncate_to: int | None = None,
    ) -> list[Ids]:
        """The ids that `generate` or `embed` reads for each input.

        `truncate_to` keeps the last so many, or for CLIP the first. Without it, a text that is far
        over `max_length` is refused, so that it is never tokenised whole.
        """
        return pool.encode(self._frontend, inputs, task, truncate_to)

    @keywords_of(SamplingParams)
    def generate(
        self,
        prompts: Iterable[Input],
        *,
        n: int = 1,
        top_logprobs: int | None = None,
        entropy: bool = False,
        return_logits: bool = False,
        on_result: Callable[[int, Generation], object] | None = None,
        **sampling: Any,
    ) -> list[Generation]:
        """Continue each prompt `n` times: greedily, unless `temperature` is above 0.

        A sampling option takes one value, or a list with one per prompt; for `stop` and
        `eos_token_ids` that is a list of lists. A prompt keeps its last `max_length -
        max_new_tokens` tokens. An EOS cannot be one of the first `min_new_tokens` tokens.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy, return_logits)
        stream = generate.stream(self._frontend, prompts, n, options, sampling, ends_at_close=False)
        return stream.results(on_result)

    @keywords_of(SamplingParams)
    def stream(
        self,
        prompt: Input,
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        return_logits: bool = False,
        **sampling: Any,
    ) -> Generator[GenerationChunk, None, None]:
        """Continue one prompt as `generate` would, and yield a chunk for each token.

        Closing the iterator aborts the request.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy, return_logits)
        return generate.stream(self._frontend, [prompt], 1, options, sampling).__iter__()

    @keywords_of(SamplingParams)
    def stream_batch(
        self,
        prompts: Iterable[Input],
        *,
        n: int = 1,
        top_logprobs: int | None = None,
        entropy: bool = False,
        return_logits: bool = False,
        after_echo: bool = False,
        **sampling: Any,
    ) -> Stream:
        """As `generate`, but with a chunk for each token, in a `for` or an `async for` loop.

        Set `after_echo` if the text is to follow the prompt's whole characters. It then starts with
        a replacement character where a prompt ends inside a character that no new token completes.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy, return_logits)
        return generate.stream(self._frontend, prompts, n, options, sampling, after_echo)

    def step_until(self, future: Future[Any]) -> None:
        """Run the asynchronous calls of other threads on this one, until `future` is done.

        Otherwise a worker thread runs them. On a CPU, the thread that loaded the model is faster.
        """
        self._client.lend_thread(future)

    def update_weights(
        self,
        state_dict: Mapping[str, Tensor] | str | os.PathLike[str],
        revision: str | None = None,
        *,
        lora_config: Any = None,
    ) -> None:
        """Swap in new weights without compiling. An update that is refused changes nothing.

        A state dict holds some or all weights, under transformers' names. LoRA weights replace the
        last adapter, and need `lora_config`, a `peft.LoraConfig` or a dict, unless that adapter's
        applies. A folder, or a hub id at `revision`, holds a model, a LoRA adapter or both.
        """
        if self._frontend.image_tower:
            raise InputError("a model of two towers cannot swap weights; load the new checkpoint")
        weights.update(self._client, self.tokenizer, state_dict, revision, lora_config)

    def disable_adapter(self) -> AbstractContextManager[None]:
        """Inside this `with` block, the weights are the base model's, for every thread.

        The tokenizer stays as it is, and updates are refused until the block ends.
        """
        return weights.adapter_disabled(self._client)

    def remove_adapter(self) -> None:
        """Go back to the base model's weights for good. The tokenizer stays as it is."""
        weights.remove_adapter(self._client)

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes that earlier calls computed. No result depends on them."""
        self._client.reset_prefix_cache()

    def warm_up(self, *, generate: bool = False) -> None:
        """Do now what the first call would wait for, such as compiling the graphs for decoding."""
        decoder_input_ids = [[0]] if self.is_encoder_decoder else None
        if self._frontend.has_lm_head:
            self.logits([[0]], decoder_input_ids=decoder_input_ids)
            self._client.prepare(decode=flag("generate", generate), everything=True)
        else:
            self.hidden_states([[0]], decoder_input_ids=decoder_input_ids)

    def fingerprint(self) -> str:
        """A digest of the config, weights, adapter and tokenizer. It reads a local model whole."""
        return self._client.origin.fingerprint(self.tokenizer)

    def close(self) -> None:
        """Free the device. Closing twice does no harm."""
        for client in self._frontend.clients:
            client.close()

    def _fingerprint_in_format_1(self) -> str:
        return self._client.origin.fingerprint_in_format_1(self.tokenizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shown = ("name", "backend", "dtype", "tp_degree", "dp_degree", "max_length")
        return f"Model({', '.join(f'{key}={self._info[key]!r}' for key in shown)})"


def compare(
    base: Model, other: Model, inputs: Iterable[Input | tuple[Input, Input]]
) -> list[Comparison]:
    """Compare two models on documents, or on the continuations of (context, continuation) pairs.

    Both are fed the tokens that `base` would score, within the shorter of their `max_length`s.
    """
    if not isinstance(base, Model) or not isinstance(other, Model):
        raise InputError("compare takes two models; get them from logitpack.load")
    return compare_frontends(base._frontend, other._frontend, inputs)
