"""`generate` and the streams. All of them, and so the server, read the engine through `Stream`."""

import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from logitpack.api import Frontend, LogprobOptions, check_callback
from logitpack.api.lengths import room_beside
from logitpack.arguments import each_request, flag, integer, listed
from logitpack.arrays import Ids
from logitpack.engine.call import Call, Pending
from logitpack.engine.request import RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.options import SAMPLING_OPTIONS, SamplingParams, plain
from logitpack.results import Generation, GenerationChunk
from logitpack.text.chat import is_chat
from logitpack.text.detokenizer import Completion
from logitpack.threads import in_thread

_MOST_SAMPLES_OF_A_PROMPT = 1_000_000
_MOST_SAMPLES_IN_A_CALL = 10_000_000
# Unless a sample has stop strings, `generate` turns this many of its tokens into text at a time.
_CHUNK_TOKENS = 32

OnResult = Callable[[int, Generation], object] | None


@dataclass(frozen=True)
class _Prompt:
    context: Ids
    truncated: bool
    sampling: SamplingParams


class Stream:
    """The tokens of several samples, as they are generated. Nothing runs until it is read.

    Read it once: with `for` or `async for`, which give a chunk for each token, or with `results`
    or `results_async`. Leaving its `with` block, or calling `abort`, ends what is unfinished.
    """

    def __init__(
        self,
        frontend: Frontend,
        prompts: Sequence[_Prompt],
        n: int,
        options: LogprobOptions,
        after_echo: bool,
        ends_at_close: bool,
    ) -> None:
        self._frontend, self._prompts, self._n = frontend, prompts, n
        self._options, self._after_echo = options, after_echo
        self._completions: dict[int, Completion] = {}  # Each unfinished sample has one.
        requests = []
        for prompt in prompts:
            for sampling in each_sample(prompt.sampling, prompt.context, n):
                requests.append(frontend.request(prompt.context, options.spec, sampling=sampling))
        self._call = Call(
            frontend.client, requests, input_of=lambda index: index // n, is_stream=ends_at_close
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __iter__(self) -> Generator[GenerationChunk, None, None]:
        self._prepare()
        with self._call:
            for output in self._call:
                yield self._chunk([output])

    async def __aiter__(self) -> AsyncGenerator[GenerationChunk, None]:
        await self._prepare_async()
        with self._call:
            async for output in self._call:
                yield self._chunk([output])

    def results(self, on_result: OnResult = None) -> list[Generation]:
        """What `generate` gives. A sample that is aborted meanwhile is left out."""
        pending = self._pending(on_result)
        self._prepare()
        return pending.wait()

    async def results_async(self, on_result: OnResult = None) -> list[Generation]:
        pending = self._pending(on_result)
        await self._prepare_async()
        return await pending.wait_async()

    def abort(self, index: int | None = None) -> None:
        """Give up one sample, or all."""
        self._call.abort(index)

    def _prepare(self) -> None:
        if self._prompts:
            self._frontend.client.prepare(decode=True)

    async def _prepare_async(self) -> None:
        if not self._frontend.client.can_decode:
            await in_thread(self._prepare)

    def _pending(self, on_result: OnResult) -> Pending[list[Generation]]:
        collector = _Collector(self._prompts, self._n, on_result)
        unread: dict[int, list[RequestOutput]] = defaultdict(list)

        def add(output: RequestOutput) -> None:
            index = output.request
            unread[index].append(output)
            may_stop = self._prompts[index // self._n].sampling.stop
            if output.finished or may_stop or len(unread[index]) == _CHUNK_TOKENS:
                collector.add(self._chunk(unread.pop(index)))

        return Pending(self._call, add, collector.results)

    def _chunk(self, outputs: Sequence[RequestOutput]) -> GenerationChunk:
        """`outputs` are the next of one sample."""
        index = outputs[0].request
        values = TokenOutputs.concatenate([each.values for each in outputs])
        if index not in self._completions:
            prompt, tokenizer = self._prompts[index // self._n], self._frontend.inputs.tokenizer
            self._completions[index] = Completion(
                tokenizer, prompt.context, prompt.sampling, self._after_echo
            )
        fields = self._completions[index].add(values.token_ids.tolist(), outputs[-1].finished)
        if fields["finish_reason"]:
            self.abort(index)  # The engine knows no stop strings.
            del self._completions[index]
        fields |= self._options.fields(values)
        return GenerationChunk(
            index=index, token_ids=values.token_ids, logits=values.logits, **fields
        )


class _Collector:
    """Joins chunks into results. It keeps their bytes, as their objects take fifty times more."""

    def __init__(self, prompts: Sequence[_Prompt], n: int, on_result: OnResult) -> None:
        check_callback(on_result)
        self._prompts, self._n, self._on_result = prompts, n, on_result
        self._unfinished: dict[int, dict[str, bytearray]] = {}
        self._results: dict[int, Generation] = {}

    def add(self, chunk: GenerationChunk) -> None:
        arrays = {name: each for name, each in vars(chunk).items() if isinstance(each, np.ndarray)}
        if chunk.index not in self._unfinished:
            self._unfinished[chunk.index] = {name: bytearray() for name in (*arrays, "text")}
        stored = self._unfinished[chunk.index]
        stored["text"] += (chunk.text or "").encode()
        for name, array in arrays.items():
            stored[name] += array.tobytes()
        if not chunk.finish_reason:
            return
        del self._unfinished[chunk.index]
        fields: dict[str, Any] = {
            name: np.frombuffer(stored[name], last.dtype).reshape(-1, *last.shape[1:])
            for name, last in arrays.items()
        }
        text = None if chunk.text is None else stored["text"].decode()
        if text is not None:  # The tokens of a stop string lie beyond the text.
            fields["text_offsets"] = fields["text_offsets"].clip(max=len(text))
        prompt = self._prompts[chunk.index // self._n]
        self._results[chunk.index] = Generation(
            context_ids=prompt.context,
            truncated=prompt.truncated,
            finish_reason=chunk.finish_reason,
            text=text,
            **fields,
        )
        if self._on_result:
            self._on_result(chunk.index, self._results[chunk.index])

    def results(self) -> list[Generation]:
        return [self._results[index] for index in sorted(self._results)]


def stream(
    frontend: Frontend,
    given: Any,
    n: Any,
    options: LogprobOptions,
    sampling: Mapping[str, Any],
    after_echo: Any = False,
    ends_at_close: bool = True,
) -> Stream:
    """Each of `sampling` is one value, or a list with one for each prompt."""
    if unknown := sampling.keys() - SAMPLING_OPTIONS.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    n, items = integer("n", n, 1, _MOST_SAMPLES_OF_A_PROMPT), listed("prompts", given)
    if n > 1 and n * len(items) > _MOST_SAMPLES_IN_A_CALL:
        raise InputError(
            f"n={n} of {len(items)} prompts is more than {_MOST_SAMPLES_IN_A_CALL:,} samples; "
            "make several calls"
        )
    frontend.client.check_open()  # A stream reaches the engine only when it is read.
    frontend.require("generate")
    contexts, vocab = frontend.inputs.prompts(items), frontend.architecture.vocab
    columns = {name: _per_prompt(name, each, len(items), vocab) for name, each in sampling.items()}

    def prompt(index: int) -> _Prompt:
        params = SamplingParams(**{name: column[index] for name, column in columns.items()})
        return _prepared_prompt(
            frontend, contexts[index], params, may_be_cut=not is_chat(items[index])
        )

    prompts = each_request(prompt, range(len(items)))
    frontend.warn_of_truncation(sum(each.truncated for each in prompts), len(prompts), stacklevel=4)
    return Stream(frontend, prompts, n, options, flag("after_echo", after_echo), ends_at_close)


def _per_prompt(name: str, value: Any, count: int, vocab: int) -> list[Any]:
    """An option's checked value for each prompt."""
    option, value = SAMPLING_OPTIONS[name], plain(value)
    is_per_prompt = isinstance(value, list | tuple | range)
    if is_per_prompt and option.is_list:
        is_per_prompt = any(each is None or isinstance(plain(each), list | tuple) for each in value)
    if not is_per_prompt:
        return [option.checked(name, value, vocab)] * count
    if len(value) != count:
        raise InputError(
            f"{name} has {len(value)} entries for {count} prompts; give one, or one each"
        )
    return each_request(lambda each: option.checked(name, each, vocab), value)


def _prepared_prompt(
    frontend: Frontend, context: Ids, params: SamplingParams, may_be_cut: bool
) -> _Prompt:
    """A prompt that leaves room for its new tokens, with what the model adds to its options."""
    budget = params.max_new_tokens
    room = room_beside(frontend, budget)
    if room < 1 or budget > frontend.max_length:
        raise InputError(
            f"max_new_tokens={budget} leaves no room for a prompt within "
            f"max_length={frontend.max_length}; lower the first or raise the second "
            f"(--max-length {budget + len(context)})"
        )
    if params.stop and frontend.inputs.tokenizer is None:
        raise InputError(
            "stop strings need a tokenizer; use eos_token_ids, or load with tokenizer="
        )
    if truncated := len(context) > room:
        frontend.check_cut(may_be_cut)
        context = context[-room:]
    return _Prompt(context, truncated, with_defaults(frontend, params))


def with_defaults(frontend: Frontend, params: SamplingParams) -> SamplingParams:
    if params.seed is None and params.temperature:  # So torch.manual_seed governs the samples.
        params = replace(params, seed=int(torch.randint(2**62, ())))
    if params.eos_token_ids is None:
        params = replace(params, eos_token_ids=frontend.eos_ids)
    return params


def each_sample(params: SamplingParams, prompt: Ids, n: int) -> list[SamplingParams]:
    """The prompt's ids pick its random numbers, so the rest of the call changes nothing."""
    key = zlib.crc32(prompt.tobytes())
    return [replace(params, substream=(key, sample)) for sample in range(n)]
