"""`logitpack eval`: lm-eval's own command line, with logitpack as its default back end.

lm-eval 0.4.13 does not read entry points, so its own command cannot find that back end.
"""

import copy
import gc
import logging
import pkgutil
import sys
from argparse import Namespace
from importlib import import_module
from typing import Any

import typer

from logitpack.errors import InputError, import_extra

_log = logging.getLogger("logitpack")
# The subclass, in `integrations.lm_eval`, that runs for each of these back ends of lm-eval's.
_SUBCLASSES = {
    "HFLM": "hf.KeyedHFLM",
    "LocalChatCompletion": "clients.ChatClient",
    "LocalCompletionsAPI": "clients.CompletionsClient",
}
_ALSO_FLAGS = ("batch_size", "device", "max_batch_size")

app = typer.Typer()


@app.command(
    "eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def evaluate(context: typer.Context) -> None:
    """Run lm-eval, on logitpack unless --model names another back end."""
    harness = import_extra("lm_eval.__main__", "eval", "logitpack eval")
    if not {"-h", "--help"} & set(context.args):
        import_module("logitpack.integrations.lm_eval")
    own, sys.argv = sys.argv, ["logitpack eval", *context.args]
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

    original, registry.get_model = registry.get_model, get_model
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
        _log.warning("%s", str(error))
    _log.warning(
        "running lm-eval's hf back end instead, in %s; --model logitpack would stop here",
        model_args["dtype"],
    )
    gc.collect()  # This frees our model, if it was loaded, before `hf` loads its own.
    # `hf` would get these twice, since the harness always passes them from its own flags.
    flags = {name: model_args.pop(name) for name in _ALSO_FLAGS if name in model_args}
    _run(cli, arguments, {"HFLM": "hf.FallbackLM"}, model="hf", model_args=model_args, **flags)
