"""`logitpack generate`: continue one prompt."""

import random
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import logitpack
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags, sampling_flags
from logitpack.cli.progress import summarise
from logitpack.errors import InputError
from logitpack.text.chat import Chat, parse_template_kwargs

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Generation
    from logitpack.text.inputs import Input

app = typer.Typer()

MAX_SAMPLES = 1_000_000
# Samples are drawn and printed in batches, so that memory does not grow with -n.
_BATCH_SAMPLES = 4096
_BATCH_NUMBERS = 4_000_000  # token ids and log-probabilities


@app.command()
@load_flags()
@sampling_flags()
def generate(
    *,
    name: ModelArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="Taken as it is; - for standard input.")
    ],
    load_options: LoadKeywords,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="The most to generate.")] = 64,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End at this text. Repeatable.")
    ] = None,
    eos_token_id: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="End at this token. Repeatable.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put the prompt in the chat template, as the user's.")
    ] = False,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --chat: options for the template.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON Lines with per-token log-probabilities.")
    ] = False,
    top_logprobs: Annotated[
        int | None, typer.Option(metavar="K", help="Print JSON with the K likeliest tokens.")
    ] = None,
    entropy: Annotated[bool, typer.Option("--entropy", help="Print JSON with entropies.")] = False,
    n: Annotated[
        int, typer.Option("--n", "-n", metavar="N", help=f"Draw N samples, up to {MAX_SAMPLES:,}.")
    ] = 1,
    sampling: dict[str, Any],
) -> None:
    """Continue a prompt, and print the new text."""
    from logitpack.jobs.write import encode_row

    if not 1 <= n <= MAX_SAMPLES:
        raise InputError(f"-n takes 1 to {MAX_SAMPLES:,} samples, not {n:,}")
    if chat_template_kwargs is not None and not chat:
        raise InputError("--chat-template-kwargs is for a chat; pass --chat too")
    template_kwargs = parse_template_kwargs(chat_template_kwargs)
    flags = {
        "max_new_tokens": max_new_tokens,
        "entropy": entropy,
        "stop": stop or None,
        "eos_token_ids": eos_token_id or None,
        "top_logprobs": top_logprobs,
    }
    options = sampling | {key: flag for key, flag in flags.items() if flag is not None}
    text = _read_standard_input() if prompt == "-" else prompt
    with logitpack.load(name, **load_options) as model:
        started = time.monotonic()
        request = _as_chat(text, template_kwargs, model.tokenizer) if chat else text
        for index, result in enumerate(_samples(model, request, len(text), n, options)):
            if as_json or top_logprobs or entropy:
                sys.stdout.buffer.write(encode_row(_describe(result, model.tokenizer)))
            else:
                print(f"---\n{result.text}" if index else result.text)
        sys.stdout.flush()
        stats, seconds = model.stats, time.monotonic() - started
        summarise(model.backend, n, stats.tokens_requested, stats.tokens_computed, seconds)


def _read_standard_input() -> str:
    """All of it, decoded as a text file is."""
    from logitpack.jobs.read import decode, fault_in, unpack
    from logitpack.jobs.rows import MAX_ROW_SIZE

    _, stream = decode(unpack(sys.stdin.buffer)[1], "utf-8")
    stream.reconfigure(newline=None)
    if fault_in(text := stream.read(MAX_ROW_SIZE + 1)):
        raise InputError(
            f"standard input must be UTF-8 text of at most {MAX_ROW_SIZE:,} characters"
        )
    return text


def _samples(
    model: "Model", prompt: "Input", length: int, n: int, options: dict[str, Any]
) -> Iterator["Generation"]:
    per_token = 2 + 2 * options.get("top_logprobs", 0)
    per_sample = min(length, model.max_length) + options["max_new_tokens"] * per_token
    size = min(max(_BATCH_NUMBERS // max(per_sample, 1), 1), _BATCH_SAMPLES)
    seeds = random.Random(str(options.get("seed")))
    for start in range(0, n, size):
        try:
            yield from model.generate([prompt], n=min(size, n - start), **options)
        except InputError as error:
            raise InputError(error.reason) from error  # There is one prompt, so drop its index.
        if "seed" in options:  # The same seed would draw the same batch again.
            options = options | {"seed": seeds.getrandbits(63)}


def _as_chat(text: str, template_kwargs: dict[str, Any], tokenizer: Any) -> Chat:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError("--chat needs a chat template, and this model has none; leave it out")
    return Chat([{"role": "user", "content": text}], template_kwargs=template_kwargs)


def _describe(result: "Generation", tokenizer: Any) -> dict[str, Any]:
    from logitpack.jobs.tasks import token_fields

    return {
        "text": result.text,
        "finish_reason": result.finish_reason,
        "logprob": result.logprob,
        "truncated": result.truncated,
        "context_ids": result.context_ids.tolist(),
    } | token_fields(result, tokenizer)
