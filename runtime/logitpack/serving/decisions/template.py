"""How a question of `/v1/decisions` becomes a prompt and its labels."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from logitpack.errors import InputError
from logitpack.text.template import placeholder

# The input comes first, so that all questions share it. The options are not listed, since a small
# model then picks by place. Calibration keeps the shortest description from always winning, but it
# makes choices among bare values less accurate.
DEFAULT_TEMPLATE = """\
{{ input }}

Question: {{ instructions }}{{ " Yes or no?" if type == "predicate" else "" }}
{%- set answer_prefix = "Answer:" %}
{% set calibrate = type != "choice" or options | selectattr("description") | list %}
"""
_SETTINGS = ("labels", "answer_prefix", "calibrate")


class Option(NamedTuple):
    value: str
    description: str = ""


class Prompt(NamedTuple):
    text: str
    answer_prefix: str  # The start of the answer, which each label follows.
    labels: tuple[str, ...]
    calibrate: bool


YES_OR_NO = (Option("Yes"), Option("No"))


def render(
    source: str, text: str, instructions: str, kind: str, options: Sequence[Option]
) -> Prompt:
    """`source` is a template, `text` the request's input, and `kind` the question's type."""
    variables = {"input": text, "instructions": instructions, "type": kind, "options": options}
    labels = [f"{value}: {about}" if about else value for value, about in options]
    try:
        module = _compiled(source).make_module(variables)
        labels = list(getattr(module, "labels", labels))
        prefix = str(getattr(module, "answer_prefix", "") or "")
        calibrate = bool(getattr(module, "calibrate", False))
    except Exception as error:  # A template is a program, and may raise anything.
        line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(
            f"the decision template failed{line} ({error!s:.200}); correct it. "
            f"Its variables are {', '.join(variables)}"
        ) from None
    # Jinja keeps a name to itself if it starts with an underscore.
    if unknown := [name for name in vars(module) if name[0] != "_" and name not in _SETTINGS]:
        raise InputError(
            f"the decision template sets {unknown[0]!r}, which is not one of "
            f"{', '.join(_SETTINGS)}; correct it, or if it is your own, start it with _"
        )
    are_texts = all(isinstance(each, str) and each.strip() for each in labels)
    if len(labels) != len(options) or not are_texts:
        raise InputError(
            f"the decision template set labels to {labels!r:.60} for a {kind} with "
            f"{len(options)} options; give one text for each option"
        )
    return Prompt(str(module), prefix, tuple(labels), calibrate)


def check_template(source: str) -> None:
    """Refuse a template that fails, or that leaves out a part of a question."""
    text, instructions, first, second = map(placeholder, range(4))
    described = [Option("first", first), Option("second", second)]
    bare = [Option(first), Option(second)]
    cases = [("predicate", YES_OR_NO), *product(("choice", "score"), (described, bare))]
    for kind, options in cases:
        prompt = render(source, text, instructions, kind, options)
        shown = "".join([prompt.text, prompt.answer_prefix, *prompt.labels])
        parts = [("input", text), ("instructions", instructions)]
        parts += [("each option's description", each.description) for each in options]
        if options is bare:
            parts += [("each option's value", each.value) for each in options]
        for name, part in parts:
            if part not in shown:
                raise InputError(f"the decision template leaves out {name} for a {kind}; print it")


@lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source)
