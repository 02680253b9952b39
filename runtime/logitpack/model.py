"""A loaded model."""

import copy
import hashlib
import operator
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple, Self, overload

import numpy as np
from torch import Tensor

from logitpack.api import (
    Frontend,
    LogprobOptions,
    choose,
    classify,
    embed,
    generate,
    logits,
    masked,
    score,
    surprisal,
    weights,
)
from logitpack.api.compare import compare_frontends
from logitpack.api.encode import encode
from logitpack.api.generate import Stream
from logitpack.api.preprocess import Encoding, with_settings
from logitpack.api.prompts import score_prompts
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


class _Scorer(NamedTuple):
    pairs: Callable[[Frontend, Any, LogprobOptions, score.OnScore], masked.PendingScores]
    documents: Callable[..., list[Score]]
    surprisal: Callable[[Frontend, Any, bool], list[Surprisal]]


_LEFT_TO_RIGHT = _Scorer(score.score, score.score_documents, surprisal.surprisal)
_MASKED = _Scorer(masked.score, masked.score_documents, masked.surprisal)


class Model:
    """A loaded model, as `load` and `from_transformers` return it.

    An input is a text, a chat or a list of token ids. Ids are used as given, and text gets a BOS if
    the tokenizer adds one. Results come in the order of the inputs. Any thread may call a model,
    and calls that overlap share forward passes. Several methods take these keywords:

    - `top_logprobs=k` adds the k likeliest tokens at each position. Above 128 it is slower on the
      compiled back ends, which must then copy whole logits to the host.
    - `entropy=True` adds the entropy at each position.
    - `temperature`, in the methods that score, divides the logits before the softmax.
    - `on_result` is called with each result's index and the result, as soon as that one is ready.
    """

    def __init__(self, frontend: Frontend, info: Mapping[str, Any]) -> None:
        self._frontend, self._client, self._info = frontend, frontend.client, info
        self._scorer = _MASKED if frontend.is_encoder else _LEFT_TO_RIGHT
        self.tokenizer: Any = frontend.inputs.tokenizer and frontend.inputs.tokenizer.hf
        """The transformers tokenizer, or `None` if the checkpoint has none."""
        self.backend: str = info["backend"]
        """The name of the back end that runs the model."""
        self.max_length = frontend.max_length
        """The most tokens that the model sees at once."""
        self.vocab_size = frontend.architecture.vocab
        """The number of logits at each position."""
        self.is_encoder_decoder = frontend.is_encoder_decoder
        """Whether the model has both an encoder and a decoder, as T5 does."""
        self.is_encoder = frontend.is_encoder
        """Whether each token also sees the later ones, as in BERT."""

    @property
    def stats(self) -> Stats:
        """Running totals of the work that the model has done."""
        return reduce(operator.add, (client.stats for client in self._frontend.clients))

    @property
    def status(self) -> Status:
        """Whether the model can still run, and how much work it has. This never waits."""
        return reduce(operator.add, (client.status for client in self._frontend.clients))

    @property
    def labels(self) -> list[str] | None:
        """A classifier's name for each column that `classify` gives. Other models have None."""
        return list(self._frontend.labels) or None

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
        """What was loaded and how it runs, as a dict that can be saved as JSON.

        `name` and `revision` are the base model's. `adapter` is the adapter that is applied now:
        its name, `"<in memory>"` or `None`. `start_token_id` is the token that a document is scored
        after. `tasks` lists what the model can do, out of `"score"`, `"generate"`, `"classify"`,
        `"embed"` and `"embed_images"`. A folder with a `CrossEncoder`'s modules also has
        `cross_encoder`, a digest of their settings.
        """
        info = {**self._info, "adapter": self._client.origin.applied_adapter}
        if (saved := self._frontend.pooling) and saved.is_cross_encoder:
            info["cross_encoder"] = saved.digest()
        return copy.deepcopy(info)

    @overload
    def logits(self, inputs: Batch, **options: Any) -> Tensor: ...
    @overload
    def logits(self, inputs: Iterable[Input], **options: Any) -> list[Tensor]: ...
    def logits(  # type: ignore[misc]
        self,
        inputs: Batch | Iterable[Input],
        *,
        attention_mask: Batch | None = None,
        token_type_ids: Batch | Iterable[Sequence[int]] | None = None,
        positions: Literal["all", "last"] = "all",
        decoder_input_ids: Batch | Iterable[Sequence[int]] | None = None,
    ) -> Tensor | list[Tensor]:
        """The logits at every position, in float32 on the CPU. Row i predicts token i + 1.

        In a masked model, row i predicts token i itself. Nothing is masked for you.

        A tensor [batch, length] gives [batch, length, vocabulary]. A list of inputs gives a list of
        [length, vocabulary].

        Args:
            attention_mask: It marks a tensor's padding, on either side. Padded positions get zeros,
                and the others get what they would without padding.
            token_type_ids: A BERT needs these with the ids of a pair of texts.
            positions: `"last"` gives only each sequence's last position, without the length axis.
            decoder_input_ids: T5 needs these. The rows are then the decoder's.
        """
        asked = logits.ForwardArguments(
            inputs, attention_mask, token_type_ids, positions, decoder_input_ids
        )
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
        token_type_ids: Batch | Iterable[Sequence[int]] | None = None,
        positions: Literal["all", "last"] = "all",
        layers: Sequence[int] | None = None,
        decoder_input_ids: Batch | Iterable[Sequence[int]] | None = None,
    ) -> Tensor | list[Tensor]:
        """The last layer's states after the final norm. Inputs and shapes are as for `logits`.

        Args:
            layers: The layers to return, on a new axis before the length. As in transformers, 0 is
                the embedding and -1 is the last. A compiled back end builds one more graph when
                this is first used.
        """
        asked = logits.ForwardArguments(
            inputs, attention_mask, token_type_ids, positions, decoder_input_ids
        )
        return logits.hidden_states(self._frontend, asked, layers)

    def score(
        self,
        pairs: Iterable[tuple[Input, Input]],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
        on_result: Callable[[int, Score], object] | None = None,
    ) -> list[Score]:
        """The log-probability of each continuation after its context.

        A pair of more than `max_length + 1` tokens loses the start of its context, and the call
        warns. It is refused instead if the context is a chat, or if the default `max_length` is
        less than the model can read. A continuation of more than `max_length` tokens is always
        refused.

        No space is added between the two texts, and the call warns if many continuations seem to
        lack one. White space at the end of a context moves to the continuation, unless one of the
        two is ids. If a token would span the join, the continuation is tokenised by itself. Where
        even that would change the text, the spanning token is scored whole.

        An empty context stands for one token: the tokenizer's BOS, or else the config's, or else an
        EOS, if possible one that does not end a chat's turn.

        A masked model reads the pair as one text, and scores the continuation's tokens as in
        `score_documents`. An empty context is then no context, and the pair and its special tokens
        must fit in `max_length`.
        """
        options = LogprobOptions.checked(
            self.vocab_size, top_logprobs, entropy, temperature=temperature
        )
        return self._scorer.pairs(self._frontend, pairs, options, on_result).wait()

    async def score_async(
        self,
        pairs: Iterable[tuple[Input, Input]],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
    ) -> list[Score]:
        """`score` for an event loop. Cancelling it aborts its work."""
        options = LogprobOptions.checked(
            self.vocab_size, top_logprobs, entropy, temperature=temperature
        )
        start = partial(self._scorer.pairs, self._frontend, pairs, options, None)
        return await (await sized_work(size_of(pairs), start)).wait_async()

    async def score_prompts_async(
        self,
        prompts: Iterable[Input],
        *,
        top_logprobs: int | None = None,
        ranks: bool = False,
        temperature: float = 1.0,
        next_token: Mapping[str, Any] | None = None,
    ) -> list[Score]:
        """Score each prompt of `generate` from its second token on, as a server is asked to.

        A prompt may have up to `max_length + 1` tokens.

        Args:
            ranks: Add each token's rank. The compiled back ends then copy whole logits to the host
                wherever the token is not among the 20 likeliest.
            next_token: Options of `generate`. Each score then ends with the first token that
                `generate` would give, from the same forward pass.
        """
        options = LogprobOptions.checked(
            self.vocab_size, top_logprobs, False, ranks=ranks, temperature=temperature
        )
        start = partial(score_prompts, self._frontend, prompts, options, next_token)
        return await (await sized_work(size_of([prompts, next_token]), start)).wait_async()

    def score_documents(
        self,
        texts: Iterable[Input],
        *,
        top_logprobs: int | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
        bos_per_window: bool = False,
        on_result: Callable[[int, Score], object] | None = None,
    ) -> list[Score]:
        """Score every token of each text, or the assistant's turns of each chat, at any length.

        A long text is cut into lm-eval's windows, each of which scores the next `max_length`
        tokens. A long chat is cut into windows that overlap by half. Those start with a BOS if the
        tokenizer adds one.

        A masked model gives the pseudo-log-likelihood, as minicons' `within_word_l2r`: each token
        is predicted with itself and the rest of its word masked. This differs as follows:

        - In a long text, each token is scored in a window around it, and `truncated` is set.
        - Ids do not show where words end, so each token of them is masked alone.
        - Text and ids both get the special tokens, unless they start or end with them already.
          CLS, SEP and padding tokens are read but never scored, even where the text spells them.
        - Chats are refused. So is text with a Python tokenizer, which does not know words, and any
          input if the tokenizer has no mask token.

        Args:
            bos_per_window: Put a BOS in place of each window's first token of context. Some models
                predict badly without one. A masked model's windows have their special tokens in
                any case.
        """
        options = LogprobOptions.checked(
            self.vocab_size, top_logprobs, entropy, temperature=temperature
        )
        flag("bos_per_window", bos_per_window)
        return self._scorer.documents(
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
        """The likeliest label after each prompt. Each prompt is computed once.

        If one label's ids begin another's, it loses the longer label's probability, so "A" gets no
        credit for "A+". After a chat, a label stands where the template puts a reply's content, so
        it follows a thinking model's empty reasoning.

        Args:
            labels: One list of labels, or one list for each prompt.
            join: What goes between a text and its labels. By default, all labels get a space if the
                prompt ends in a word, or in a mark such as `:` or ` =`. None gets one in scripts
                without spaces, or if all are marks such as `.` and `?`.
        """
        options = LogprobOptions.checked(self.vocab_size, top_logprobs, entropy)
        return choose.choose(self._frontend, prompts, labels, join, options, on_result).wait()

    async def choose_async(
        self,
        prompts: Iterable[Input],
        labels: Sequence[str] | Sequence[Sequence[str]],
        *,
        join: str | None = None,
    ) -> list[Choice]:
        """`choose` for an event loop. Cancelling it aborts its work."""
        start = partial(
            choose.choose, self._frontend, prompts, labels, join, LogprobOptions(), None
        )
        return await (await sized_work(size_of([prompts, labels]), start)).wait_async()

    def surprisal(
        self, sentences: Iterable[str | Sequence[str]], *, bow_correction: bool = False
    ) -> list[Surprisal]:
        """The surprisal of each word of a text, or of each region in a list of texts.

        A text is stripped, and split at white space. White space counts towards the next word,
        unless it shares a token with the word before.

        Regions may be empty. They are stripped and joined by single spaces. No space goes before
        closing punctuation or a clitic such as `'s`, after a lone opening bracket, or within
        Chinese, Japanese, Thai or Lao. Straight double quotes open and close in turn. If a token
        would span two regions, each region of that sentence is tokenised by itself.

        A masked model scores the tokens as in `score_documents`.

        Args:
            bow_correction: Most tokenizers mark where a word begins, and so charge the end of each
                word to the next one. This moves that cost back, as minicons' option does. A masked
                model refuses it.
        """
        flag("bow_correction", bow_correction)
        return self._scorer.surprisal(self._frontend, sentences, bow_correction)

    def classify(
        self,
        inputs: Iterable[Input | Sequence[str]],
        *,
        activation: bool = False,
        prompt_name: str | None = None,
        **encoding: Any,
    ) -> Floats:
        """The logits of a classifier, a reranker or a reward model, as float32 [inputs, labels].

        An input may also be a pair of texts, such as `(query, passage)`, which gets the tokenizer's
        separators and token types. Others are tokenised, and refused for their length, as in
        `embed`. A decoder's logits are read at the last token that is not the config's
        `pad_token_id`, as in transformers.

        Args:
            activation: Apply the checkpoint's activation. Its `problem_type` decides: none for
                regression, and a sigmoid for several labels at once. Next comes the one that it
                names as a `CrossEncoder`. Otherwise one label gets a sigmoid, and more a softmax.
            prompt_name: One of a `CrossEncoder`'s prompts, in place of its default. It goes before
                a pair's first text, or is a system message if pairs go through a chat template.
            **encoding: The keywords of `encode`. With `truncate_to`, long inputs are cut as the
                tokenizer cuts them, so a pair's longer text loses tokens first.
        """
        options = Encoding(**encoding)
        return classify.classify(self._frontend, inputs, activation, prompt_name, options).wait()

    async def classify_async(
        self,
        inputs: Iterable[Input | Sequence[str]],
        *,
        activation: bool = False,
        prompt_name: str | None = None,
        **encoding: Any,
    ) -> Floats:
        """`classify` for an event loop. Cancelling it aborts its work."""
        options = Encoding(**encoding)
        start = partial(classify.classify, self._frontend, inputs, activation, prompt_name, options)
        return await (await sized_work(size_of(inputs), start)).wait_async()

    def embed(
        self,
        inputs: Iterable[Any],
        pooling: str = "auto",
        normalize: bool = False,
        *,
        prompt_name: str | None = None,
        **encoding: Any,
    ) -> Floats:
        """A vector for each input, as a float32 array [inputs, width].

        A chat is read as it stands, with no reply opened after it. Text gets the tokens that the
        tokenizer puts after it, such as an EOS, unless the checkpoint was saved as a plain language
        model. CLIP also takes images: a PIL image, a `Path` or a file's bytes.

        An input over `max_length` is refused. So is one over a sentence-transformers folder's
        limit, which is its `max_seq_length` or else the tokenizer's `model_max_length`, and counts
        the prompt and the template. Any other encoder has the tokenizer's limit.

        Args:
            pooling: `"cls"` takes an encoder's first state, `"last"` the last one, and `"mean"`
                averages all tokens. `"auto"` is the checkpoint's own pooling, or else `"mean"` for
                an encoder and `"last"` for a decoder. The checkpoint's prompt, template, length
                limit, dense layers and normalisation apply in every case.
            normalize: Scale each vector to length 1, as the checkpoint may do anyway.
            prompt_name: One of the checkpoint's prompts, in place of its default. `"query"` and
                `"document"` are empty unless the checkpoint sets them. The prompt goes before every
                text, or is a system message if the checkpoint puts text through its chat template.
                Without such a template, `include_prompt: false` leaves it out of the pooling.
            **encoding: The keywords of `encode`. With `truncate_to` and `truncation_side="right"`,
                long inputs are cut as sentence-transformers cuts them.
        """
        options = Encoding(**encoding)
        for part in embed.embed(self._frontend, inputs, pooling, normalize, prompt_name, options):
            vectors = part.wait()
        return vectors

    async def embed_async(
        self,
        inputs: Iterable[Any],
        pooling: str = "auto",
        normalize: bool = False,
        *,
        prompt_name: str | None = None,
        **encoding: Any,
    ) -> Floats:
        """`embed` for an event loop. Cancelling it aborts its work."""
        options = Encoding(**encoding)
        parts = embed.embed(self._frontend, inputs, pooling, normalize, prompt_name, options)
        size = size_of(inputs)
        while part := await sized_work(size, lambda: next(parts, None)):
            vectors = await part.wait_async()
        return vectors

    def embedding_settings(
        self, pooling: str = "auto", normalize: bool = False, *, prompt_name: str | None = None
    ) -> dict[str, Any]:
        """What `embed` would do with these options, and its vectors' `width`, as a dict."""
        return embed.Embedder(self._frontend, pooling, normalize, prompt_name).settings()

    def encode(
        self,
        inputs: Iterable[Input | Sequence[str]],
        task: Literal["generate", "embed", "classify"] = "generate",
        *,
        prompt_name: str | None = None,
        truncate_to: int | None = None,
        truncation_side: Literal["left", "right"] | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[Ids]:
        """The ids that `generate`, `embed` or `classify` reads for each input.

        A pair's ids lack its token types, so a model that reads those refuses them in `classify`.

        Args:
            prompt_name: As for `embed` and `classify`.
            truncate_to: Keep the last so many, or for CLIP the first. An encoder, and any model for
                `classify`, cuts as with the tokenizer's `truncation_side`. Without it, a text that
                is far over `max_length` is refused, so that it is never tokenised whole.
            truncation_side: Drop tokens on this side instead, as a tokenizer does: the special
                tokens that it adds are kept, and a sentence-transformers folder's limit applies.
            add_special_tokens: By default text gets them, and a chat has only its template's.
        """
        encoding = Encoding(truncate_to, truncation_side, add_special_tokens)
        return encode(self._frontend, inputs, task, prompt_name, encoding)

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
        """Continue each prompt, greedily unless `temperature` is above 0.

        The other keywords are the fields of [`SamplingParams`][logitpack.options.SamplingParams]. A
        prompt keeps its last `max_length - max_new_tokens` tokens, unless it is refused as in
        `score`.

        Args:
            n: The number of samples for each prompt, which are consecutive in the results. It may
                be up to 1,000,000, with up to 10,000,000 samples in one call.
            return_logits: Keep the logits from which each token was drawn.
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
        logprob_token_ids: Sequence[int] | None = None,
        after_echo: bool = False,
        **sampling: Any,
    ) -> Stream:
        """Continue several prompts as `generate` would, and stream a chunk for each token.

        Read the stream once: with `for` or `async for`, or by calling its `results()` or
        `results_async()`. Nothing runs until it is read, and generation pauses while the reader is
        far behind. Its `abort(index)` gives up one sample, and leaving its `with` block gives up
        all.

        Args:
            logprob_token_ids: These are the `top_ids` at each position, in place of the likeliest.
            after_echo: Set this if you will show the new text after the prompt's. If the prompt
                ends inside a character that no new token completes, the text then starts with a
                replacement character.
        """
        options = LogprobOptions.checked(
            self.vocab_size,
            top_logprobs,
            entropy,
            return_logits,
            logprob_token_ids=logprob_token_ids,
        )
        return generate.stream(self._frontend, prompts, n, options, sampling, after_echo)

    def step_until(self, future: Future[Any]) -> None:
        """Run other threads' asynchronous calls on this thread, until `future` is done.

        Otherwise a worker thread runs them, which on a CPU is slower than the thread that loaded
        the model. So start the event loop on another thread, and pass its
        `concurrent.futures.Future` here.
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

        Running calls and open streams first finish with the old weights. The tokenizer, the
        generation config and the embedding settings stay as they were loaded, so a
        sentence-transformers folder with another pooling, other prompts or other dense layers
        is refused.

        Args:
            state_dict: Some or all of the weights under transformers' names, or a LoRA adapter's
                weights. It may also be a folder, a hub id or a GGUF file that holds a whole model
                of the same architecture, an adapter, or both. A new adapter replaces the last.
            revision: A branch, tag or commit of the hub id.
            lora_config: A `peft.LoraConfig` or a dict, for an adapter's weights. Leave it out to
                keep the last adapter's.
        """
        if self._frontend.family.image_tower:
            raise InputError("a model of two towers cannot swap weights; load the new checkpoint")
        weights.update(self._frontend, state_dict, revision, lora_config)

    def disable_adapter(self) -> AbstractContextManager[None]:
        """Use the base model's weights inside a `with` block, for every thread.

        The tokenizer stays as it is. Blocks may nest, and `update_weights` and `remove_adapter` are
        refused inside one. Only the weights that the adapter changes are copied, and nothing is
        compiled. It is an error if the model has no adapter.
        """
        return weights.adapter_disabled(self._client)

    def remove_adapter(self) -> None:
        """Go back to the base model's weights for good. The tokenizer stays as it is."""
        weights.remove_adapter(self._client)

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes that earlier calls computed. No result depends on them."""
        self._client.reset_prefix_cache()

    def with_cache_salt(self, salt: str) -> Self:
        """This same model, but its calls share prefixes only with calls that have the same `salt`.

        Give each user a secret one, so that none can tell from a call's speed what others sent.
        """
        if not isinstance(salt, str) or not salt:
            raise InputError(f"a cache salt must be text that is not empty, not {salt!r:.60}")
        digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        salted = copy.copy(self)
        salted._frontend = replace(self._frontend, salt=int.from_bytes(digest) % (2**62 - 1) + 1)
        return salted

    def warm_up(self, *, generate: bool = False) -> None:
        """Do now what the first call would wait for, such as compiling every graph for scoring.

        A graph that cannot be built gives only a warning.

        Args:
            generate: Also prepare the graphs for generating text.
        """
        decoder_input_ids = [[0]] if self.is_encoder_decoder else None
        decode = flag("generate", generate) and "generate" in self._frontend.tasks
        read = self.logits if self._frontend.has_lm_head else self.hidden_states
        read([[0]], decoder_input_ids=decoder_input_ids)
        if self._frontend.has_lm_head or self.is_encoder:
            self._client.prepare(decode, everything=True)
        if tower := self._frontend.image_tower:
            tower.client.prepare(decode=False, everything=True)

    def fingerprint(self) -> str:
        """A digest of the config, weights, adapter, tokenizer and chat template.

        It does not depend on the version of `tokenizers`. It reads a local model's files whole, and
        fails if they have changed since the load. An encoder's also covers sentence-transformers'
        settings and dense layers. For a decoder, `embedding_settings` has those.
        """
        return with_settings(self._client.origin.fingerprint(self.tokenizer), self._frontend)

    def close(self) -> None:
        """Free the device, after the running calls finish. Open streams end with an error.

        Closing twice does no harm.
        """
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


def frontend_of(model: Model) -> Frontend:
    """For `selftest`, which gives the engine requests that no method of a model would make."""
    return model._frontend


def compare(
    base: Model, other: Model, inputs: Iterable[Input | tuple[Input, Input]]
) -> list[Comparison]:
    """Compare two models on documents, or on the continuations of (context, continuation) pairs.

    Both are fed the tokens that `base` would score, within the shorter of their `max_length`s.
    Their vocabularies must be the same. Only 128 MiB of each model's logits are held at a time.
    """
    if not isinstance(base, Model) or not isinstance(other, Model):
        raise InputError("compare takes two models; get them from logitpack.load")
    return compare_frontends(base._frontend, other._frontend, inputs)
