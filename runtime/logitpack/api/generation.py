"""`generate` and `stream`."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal

from logitpack.api.frontend import Frontend, LogprobOptions, check_callback
from logitpack.api.sampling_options import Prompt, checked_prompts
from logitpack.arguments import integer, listed
from logitpack.engine.call import Call
from logitpack.engine.request import RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.results import Generation, GenerationChunk
from logitpack.text.detokenizer import Detokenizer

MOST_SAMPLES = 1_000_000  # for one prompt
MOST_SAMPLES_IN_A_CALL = 10_000_000


class Completion:
    """One sample of a prompt: it turns the engine's tokens into text, and watches for stops."""

    def __init__(
        self,
        frontend: Frontend,
        prompt: Prompt,
        options: LogprobOptions,
        skip_special_tokens: bool = False,
        echo: bool = False,
    ) -> None:
        self._prompt, self._options, tokenizer = prompt, options, frontend.inputs.tokenizer
        self.detokenizer: Detokenizer | None = None
        if tokenizer is not None:
            self.detokenizer = Detokenizer(
                tokenizer, prompt.context, prompt.stop, skip_special_tokens, echo
            )
        self.finish_reason: Literal["stop", "length"] | None = None
        self._values, self._texts = list[TokenOutputs](), list[str]()

    @property
    def length(self) -> int:
        """The tokens so far."""
        return len(self._values)

    @property
    def truncated(self) -> bool:
        return self._prompt.truncated

    def add(self, output: RequestOutput) -> None:
        """If this sets `finish_reason`, abort the request: the engine knows no stop strings."""
        token, detokenizer = output.values.token_ids.item(), self.detokenizer
        is_eos = token in self._prompt.sampling.eos_ids
        text = detokenizer.add(token) if detokenizer and not is_eos else ""
        if detokenizer and output.finished:
            text += detokenizer.flush()
        if is_eos or (detokenizer and detokenizer.stopped):
            self.finish_reason = "stop"
        elif output.finished:
            self.finish_reason = "length"
        self._values.append(output.values)
        self._texts.append(text)

    def last_chunk(self) -> GenerationChunk:
        values, text = self._values[-1], self._texts[-1]
        return GenerationChunk(finish_reason=self.finish_reason, **self._fields(values, text))

    def result(self) -> Generation:
        assert self.finish_reason
        return Generation(
            context_ids=self._prompt.context,
            truncated=self._prompt.truncated,
            finish_reason=self.finish_reason,
            **self._fields(TokenOutputs.concatenate(self._values), "".join(self._texts)),
        )

    def _fields(self, values: TokenOutputs, text: str) -> dict[str, Any]:
        own = {"token_ids": values.token_ids, "logits": values.logits}
        return self._options.fields(values) | own | {"text": text if self.detokenizer else None}


def generate(
    frontend: Frontend,
    given: Any,
    sampling: Mapping[str, Any],
    n: int,
    options: LogprobOptions,
    on_result: Callable[[int, Generation], object] | None,
) -> list[Generation]:
    check_callback(on_result)
    n, items = integer("n", n, 1, MOST_SAMPLES), listed("prompts", given)
    if n > 1 and n * len(items) > MOST_SAMPLES_IN_A_CALL:
        raise InputError(
            f"n={n} of {len(items)} prompts is more than {MOST_SAMPLES_IN_A_CALL:,} samples; "
            "make several calls"
        )
    prompts = checked_prompts(frontend, items, sampling)
    frontend.warn_of_truncation(sum(prompt.truncated for prompt in prompts), len(prompts))
    requests = [each.request(frontend, options, sample) for each in prompts for sample in range(n)]
    if requests:
        frontend.client.prepare(decode=True)

    running, results = dict[int, Completion](), dict[int, Generation]()
    with Call(frontend.client, requests) as call:
        for output in call.outputs(lambda sample: sample // n):
            index = output.request
            if index not in running:
                running[index] = Completion(frontend, prompts[index // n], options)
            running[index].add(output)
            if running[index].finish_reason:
                call.abort(index)
                results[index] = running.pop(index).result()
                if on_result:
                    on_result(index, results[index])
    return [results[index] for index in range(len(requests))]


def stream(
    frontend: Frontend, given: Any, sampling: Mapping[str, Any], options: LogprobOptions
) -> Generator[GenerationChunk, None, None]:
    """Bad input is refused now, but the request is submitted only at the first `next`."""
    (prompt,) = prompts = checked_prompts(frontend, [given], sampling)
    frontend.warn_of_truncation(prompt.truncated, len(prompts))
    frontend.client.prepare(decode=True)

    def chunks() -> Generator[GenerationChunk, None, None]:
        completion = Completion(frontend, prompt, options)
        with Call(frontend.client, [prompt.request(frontend, options)], is_stream=True) as call:
            for output in call.outputs():
                completion.add(output)
                if completion.finish_reason:
                    call.abort()
                yield completion.last_chunk()

    return chunks()
