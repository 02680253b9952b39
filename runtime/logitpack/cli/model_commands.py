"""The commands `generate`, `serve` and `eval`."""

import copy
import gc
import logging
import pkgutil
import random
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import logitpack
from logitpack.cli.display import summarise
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags, sampling_flags
from logitpack.errors import InputError, import_extra
from logitpack.serving import Limits, Settings
from logitpack.text.chat import Chat, parse_template_kwargs

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Generation
    from logitpack.text.inputs import Input


_MAX_SAMPLES = 1_000_000
# Samples are drawn and printed in batches, so that memory does not grow with -n.
_BATCH_SAMPLES = 4096
_BATCH_NUMBERS = 4_000_000  # It counts token ids and log-probabilities.
# The subclass, in `integrations.lm_eval`, that runs for each of these back ends of lm-eval's.
_SUBCLASSES = {
    "HFLM": "builtin_models.KeyedHFLM",
    "LocalChatCompletion": "builtin_models.ChatClient",
    "LocalCompletionsAPI": "builtin_models.CompletionsClient",
}
# lm-eval takes these both as flags and among a model's arguments.
_ALSO_FLAGS = ("batch_size", "device", "max_batch_size")
_HELP = {
    "prompt": "The text to continue, exactly as given; - for standard input.",
    "max": "The most tokens to generate for each sample.",
    "stop": "End a sample at this text. Repeatable.",
    "eos": "End a sample at this token, in place of the model's own EOS tokens. Repeatable.",
    "chat": "Put the prompt in the model's chat template, as a user's message.",
    "template": "With --chat: options for the template, as a JSON object.",
    "json": "Print a line of JSON for each sample, with its tokens and their log-probabilities.",
    "top": "Add the K likeliest tokens at each position. It implies --json.",
    "entropy": "Add the entropy at each position, in nats. It implies --json.",
    "n": f"Draw N samples, up to {_MAX_SAMPLES:,}. They differ only if --temperature is above 0.",
    "host": "The address to listen on. 0.0.0.0 lets other machines in.",
    "port": "The port to listen on. 0 takes any free one.",
    "key": "Require this bearer key. By default none is needed.",
    "allowed": "Accept this name beside localhost as a request's Host or Origin, such as "
    "llm.example.com or *.example.com. With this flag, Host is always checked. Repeatable.",
    "served": "The model's name in replies and in /v1/models. By default it is the checkpoint's.",
    "temper": "Give prompt_logprobs at the request's temperature, as TRL expects of a teacher.",
    "truncate": "Cut the end off an input that is too long to embed, rerank or classify, as "
    "sentence-transformers does. By default it is refused, unless it has truncate_prompt_tokens.",
    "decision": "A Jinja template that replaces the prompt of /v1/decisions.",
    "logprobs": "The most alternatives that a request may ask for at each token.",
    "body": "The largest body of a request, in MiB. A larger one gets status 413.",
    "prompts": "The most prompts in a request, counting each sample. More get status 413.",
    "queue": "The most prompts in all unanswered requests. More get status 429.",
}

app = typer.Typer()
logger = logging.getLogger("logitpack")


@app.command()
@load_flags()
@sampling_flags()
def generate(
    *,
    name: ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help=_HELP["prompt"])],
    load_options: LoadKeywords,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help=_HELP["max"])] = 64,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help=_HELP["stop"])] = None,
    eos_token_id: Annotated[list[int] | None, typer.Option(metavar="ID", help=_HELP["eos"])] = None,
    chat: Annotated[bool, typer.Option("--chat", help=_HELP["chat"])] = False,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help=_HELP["template"])
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_HELP["json"])] = False,
    top_logprobs: Annotated[int | None, typer.Option(metavar="K", help=_HELP["top"])] = None,
    entropy: Annotated[bool, typer.Option("--entropy", help=_HELP["entropy"])] = False,
    n: Annotated[int, typer.Option("--n", "-n", metavar="N", help=_HELP["n"])] = 1,
    sampling: dict[str, Any],
) -> None:
    """Continue a prompt, and print the new text."""
    from logitpack.jobs.write import encode_row

    if not 1 <= n <= _MAX_SAMPLES:
        raise InputError(f"-n takes 1 to {_MAX_SAMPLES:,} samples, not {n:,}")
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


def _limit(description: str) -> Any:
    return typer.Option(metavar="N", min=1, help=description, rich_help_panel="Limits")


@app.command()
@load_flags()
def serve(
    *,
    name: ModelArgument,
    load_options: LoadKeywords,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help=_HELP["host"])] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help=_HELP["port"])] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="LOGITPACK_API_KEY", help=_HELP["key"])
    ] = None,
    allowed_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=_HELP["allowed"])
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help=_HELP["served"])
    ] = None,
    temper_prompt_logprobs: Annotated[
        bool, typer.Option("--temper-prompt-logprobs", help=_HELP["temper"])
    ] = False,
    decision_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help=_HELP["decision"])
    ] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help=_HELP["truncate"])] = False,
    max_body_mib: Annotated[int, _limit(_HELP["body"])] = Limits.body_mib,
    max_prompts: Annotated[int, _limit(_HELP["prompts"])] = Limits.prompts,
    max_queue: Annotated[int, _limit(_HELP["queue"])] = Limits.queue,
    max_logprobs: Annotated[int, _limit(_HELP["logprobs"])] = Limits.logprobs,
) -> None:
    """Serve a model to clients of OpenAI, vLLM, Cohere and Manifest."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise InputError("the key is empty or has white space at an end; give another --api-key")
    for each in allowed_host or ():
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[\dA-Fa-f:.]+\]", each):
            raise InputError(
                "--allowed-host takes a name such as example.com, *.example.com or [fd00::1], "
                f"with no scheme or port, not {each!r:.60}"
            )
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve", "logitpack serve")
    from logitpack.serving.app import serve as run_server

    limits = Limits(max_body_mib, max_prompts, max_queue, max_logprobs)
    template = _read_decision_template(decision_template) if decision_template else None
    settings = Settings(served_model_name, temper_prompt_logprobs, template, truncate)
    load = partial(logitpack.load, name, **load_options)
    run_server(load, host, port, limits, settings, api_key, allowed_host or ())


def _read_decision_template(path: Path) -> str:
    from logitpack.serving.decisions.template import check_template

    try:
        source = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot read {path} ({error}); give --decision-template a text file in UTF-8"
        ) from None
    check_template(source)
    return source


@app.command(
    "eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def evaluate(context: typer.Context) -> None:
    """Run lm-eval, on logitpack unless --model names another back end."""
    # lm-eval 0.4.13 does not read entry points, so its own command cannot find our back end.
    harness = import_extra("lm_eval.__main__", "eval", "logitpack eval")
    if not {"-h", "--help"} & set(context.args):
        import_module("logitpack.integrations.lm_eval")
    own = sys.argv
    sys.argv = ["logitpack eval", *context.args]
    try:
        harness.setup_logging()
        cli = harness.HarnessCLI()
        arguments = cli.parse_args()
        if arguments.command != "run":
            cli.execute(arguments)
        elif _settings(arguments).get("model"):
            _run(cli, arguments, _SUBCLASSES)
        else:
            _run_logitpack_or_hf(cli, arguments)
    finally:
        sys.argv = own


def _settings(arguments: Namespace) -> dict[str, Any]:
    """The settings of the command line, which override those of a --config file."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    stored = EvaluatorConfig.load_yaml_config(arguments.config) if arguments.config else {}
    return {**stored, **{name: value for name, value in vars(arguments).items() if value}}


def _run(cli: Any, arguments: Namespace, subclasses: dict[str, str], **changes: Any) -> None:
    """lm-eval's registry cannot give a built-in name to another class, so the look-up changes."""
    from lm_eval.api import registry

    def get_model(name: str) -> Any:
        found = original(name)
        if ours := subclasses.get(found.__name__):
            return pkgutil.resolve_name(f"logitpack.integrations.lm_eval.{ours}")
        return found

    original = registry.get_model
    registry.get_model = get_model
    try:
        cli.execute(Namespace(**copy.deepcopy(vars(arguments)) | changes))
    finally:
        registry.get_model = original


def _run_logitpack_or_hf(cli: Any, arguments: Namespace) -> None:
    from lm_eval.utils import simple_parse_args_string

    from logitpack.integrations.lm_eval.arguments import for_hf

    try:
        _run(cli, arguments, {}, model="logitpack")
        return
    except InputError as error:
        settings = _settings(arguments)
        given = settings.get("model_args") or {}
        given = simple_parse_args_string(given) if isinstance(given, str) else given
        model_args = for_hf({"device": settings.get("device")} | given)
        if model_args is None or "pretrained" not in given:
            raise
        logger.warning("%s", str(error))
    logger.warning(
        "running lm-eval's hf back end instead, in %s; --model logitpack would stop here",
        model_args["dtype"],
    )
    gc.collect()  # This frees our model, if it was loaded, before `hf` loads its own.
    # `hf` would get these twice, since the harness always passes them from its own flags.
    flags = {name: model_args.pop(name) for name in _ALSO_FLAGS if name in model_args}
    subclasses = {"HFLM": "builtin_models.FallbackLM"}
    _run(cli, arguments, subclasses, model="hf", model_args=model_args, **flags)
