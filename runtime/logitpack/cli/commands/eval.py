"""`logitpack eval`: lm-eval's own command line, with logitpack as its default back end.

lm-eval 0.4.13 does not read entry points, so its own command cannot find that back end.
"""

import copy
import gc
import logging
import sys
from argparse import Namespace
from importlib import import_module
from typing import Any

import typer

from logitpack.errors import InputError, import_extra

_log = logging.getLogger("logitpack")
# `hf` would fail on these too, with a less helpful message.
_NOT_FOR_HF = {
    "adapter",
    "add_bos",
    "buckets",
    "dp_degree",
    "layers_per_graph",
    "quantization",
    "tp_degree",
}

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
        if arguments.command == "run" and not _settings(arguments).get("model"):
            _run_logitpack_or_hf(cli, arguments)
        else:
            cli.execute(arguments)
    finally:
        sys.argv = own


def _settings(arguments: Namespace) -> dict[str, Any]:
    """The settings of the command line, which override those of a --config file."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    stored = EvaluatorConfig.load_yaml_config(arguments.config) if arguments.config else {}
    return {**stored, **{name: value for name, value in vars(arguments).items() if value}}


def _run_logitpack_or_hf(cli: Any, arguments: Namespace) -> None:
    from lm_eval.utils import simple_parse_args_string

    def run(model: str) -> None:
        cli.execute(Namespace(**copy.deepcopy(vars(arguments)) | {"model": model}))

    try:
        run("logitpack")
        return
    except InputError as error:
        given = _settings(arguments).get("model_args") or {}
        given = simple_parse_args_string(given) if isinstance(given, str) else given
        has_our_backend = given.get("backend", "default") not in ("default", "causal", "seq2seq")
        if has_our_backend or _NOT_FOR_HF & given.keys() or "pretrained" not in given:
            raise
        _log.warning("%s", str(error))
        _log.warning("running lm-eval's hf back end instead; --model logitpack would stop here")
    gc.collect()  # This frees our model, if it was loaded, before `hf` loads its own.
    run("hf")
