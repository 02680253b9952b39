"""Lists the public interface of the installed logitpack, and finds what a later one has broken.

A list maps each name to its facts. Every fact is compared in the way that `_broken` gives for it.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import re
from importlib import import_module
from pathlib import Path
from unittest import mock

import pydantic
import typer

import logitpack
import logitpack_compiler
from logitpack.cli import build_app
from logitpack.families import MODEL_TYPES
from tests.serving.support import serve_thread

PACKAGES = ["logitpack"] + [
    f"logitpack.integrations.{name}"
    for name in ("lamorel", "lm_eval", "ray", "transformers", "transformers_neuronx")
]
REQUIRED = "(required)"
OPTIONAL = "(optional)"  # The release's signature did not show the default.
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# A request to each route, which asks for as many fields in the reply as it can.
REQUESTS = {
    "GET /health": None,
    "GET /tokenizer_info": None,
    "GET /v1/models": None,
    "POST /completions": {"prompt": "the cat", "max_tokens": 2},
    "POST /detokenize": {"tokens": [5]},
    "POST /embed": {"prompt": "the cat"},
    "POST /params": None,
    "POST /score_sequence": {"prompt": "the cat"},
    "POST /tokenize": {"prompt": "the cat"},
    "POST /v1/completions": {"prompt": "the cat", "echo": True, "logprobs": 1, "max_tokens": 2},
}


def listing(model):
    """`model` is loaded, and has a tokenizer."""
    commands = _commands("logitpack", typer.main.get_command(build_app()))
    return dict(sorted([*_python(model), *commands, *_routes(model), *_others()]))


def breaks(released, current):
    """A sentence for each part of `released` that a program could no longer rely on."""
    found = []
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact, old in facts.items():
            found += [f"{name}: {each}" for each in _broken(fact, old, current[name].get(fact))]
    return found


def _broken(fact, old, new):
    if fact == "parameters" and new is not None:
        yield from _broken_parameters(old, new)
    elif fact == "field order":
        if [name for name in new or [] if name in old] != old:
            yield f"the fields were {old}, and are {new}"
    elif isinstance(old, list):
        yield from (
            f"{each} is no longer among its {fact}" for each in old if each not in (new or [])
        )
    elif old != new:
        yield f"{fact} was {old}, and is {new}"


def _broken_parameters(old, new):
    """Each is a dict, in order, of name: [kind, default]."""
    for position, (name, (kind, default)) in enumerate(old.items()):
        if kind.startswith("VAR_"):
            if kind not in [each for each, _ in new.values()]:
                yield f"it no longer takes {name}"
        elif name not in new:
            yield f"{name} is gone"
        elif new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind}, and is {new[name][0]}"
        elif kind in POSITIONAL and list(new).index(name) != position:
            yield f"{name} has moved"
        elif default == OPTIONAL and new[name][1] != REQUIRED:
            continue
        elif default not in (REQUIRED, new[name][1]):
            yield f"the default of {name} was {default}, and is {new[name][1]}"
    had_args = "VAR_POSITIONAL" in [kind for kind, _ in old.values()]
    for name, (kind, default) in new.items():
        if name not in old and default == REQUIRED:
            yield f"{name} is new, and required"
        elif name not in old and had_args and kind in POSITIONAL:
            yield f"{name} is new, and takes the first of the other positional arguments"


def parameters_of(function):
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind.name.startswith("VAR_"):
            found[name] = [each.kind.name, None]
        elif name != "self":
            default = REQUIRED if each.default is each.empty else repr(each.default)
            found[name] = [each.kind.name, default]
    return found


def _python(model):
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isclass(value):
                yield from _class(path, value)
            else:
                yield path, {"parameters": parameters_of(value)}
    attributes = [name for name in dir(model) if not name.startswith("_")]
    yield "a loaded model", {"attributes": attributes, "info": list(model.info)}


def _class(path, cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("logitpack")]
    # Programs rely on the errors that they can catch, and on the class that an adapter imitates.
    bases = cls.__mro__[1:-1]
    if not issubclass(cls, Exception):
        bases = [each for each in bases if each not in ours][:1]
    facts = {"bases": [each.__name__ for each in bases]}
    if issubclass(cls, enum.Enum):
        yield path, {"members": [f"{each.name}={each.value}" for each in cls]}
        return
    if dataclasses.is_dataclass(cls):
        facts["field order"] = [field.name for field in dataclasses.fields(cls)]
    yield path, facts
    special = {"__add__", "__call__", "__enter__", "__exit__"}
    if cls is not logitpack.Model:  # Only `load` and `from_transformers` make one.
        special.add("__init__")
    for name in {name for each in ours for name in vars(each)}:
        if (name in special or not name.startswith("_")) and name not in facts.get(
            "field order", []
        ):
            member = getattr(cls, name)
            if isinstance(member, property | functools.cached_property):
                yield f"{path}.{name}", {}
            elif inspect.isroutine(member):
                yield f"{path}.{name}", {"parameters": parameters_of(member)}


def _commands(path, command):
    def default(parameter):
        return REQUIRED if parameter.required else str(parameter.default)

    parameters = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, each in enumerate(arguments, start=1):
        parameters[f"argument {position}"] = ["POSITIONAL_ONLY", default(each)]
    for each in (each for each in command.params if each not in arguments):
        for flag in each.opts + each.secondary_opts:
            parameters[flag] = ["SWITCH" if each.is_flag else "TAKES_A_VALUE", default(each)]
            kind = each.type_descriptor.annotation
            facts = {"choices": list(map(str, kind)) if isinstance(kind, enum.EnumType) else []}
            facts |= {"repeats": each.multiple, "variable": each.envvar}
            if facts := {key: value for key, value in facts.items() if value}:
                yield f"$ {path} {flag}", facts
    yield f"$ {path}", {"parameters": parameters}
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", child)


def _routes(model):
    """Asks a running server, and notes the pydantic class with which it reads each body."""
    validate, forms = pydantic.BaseModel.model_validate.__func__, []

    def noting(form, *arguments, **keywords):
        forms.append(form)
        return validate(form, *arguments, **keywords)

    with (
        mock.patch.object(pydantic.BaseModel, "model_validate", classmethod(noting)),
        serve_thread(model) as client,
    ):
        for route, body in REQUESTS.items():
            forms.clear()
            method, path = route.split()
            status, reply = client.ask(path, body, method)
            facts = {"status": status, "reply fields": sorted(set(_paths(reply)))}
            yield route, facts | ({"parameters": dict(_fields(forms[0]))} if forms else {})
        for path in ("/v1/completions", "/completions"):
            status, reply = client.ask(path, {})
            yield f"POST {path}, refused", {"status": status, "reply fields": list(_paths(reply))}
        metrics = re.findall(r"^# TYPE (.+)$", client.metrics(), re.MULTILINE)
        yield "GET /metrics", {"metrics": [each for each in metrics if "_created" not in each]}


def _fields(form, prefix=""):
    for name, field in form.model_fields.items():
        default = REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        if isinstance(default, pydantic.BaseModel):
            yield from _fields(type(default), f"{name}.")
        else:
            yield prefix + name, ["KEYWORD_ONLY", default if field.is_required() else repr(default)]


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix)
    elif isinstance(value, dict) and not prefix.endswith("top_logprobs."):  # Its keys are tokens.
        for key, item in value.items():
            yield prefix + key
            yield from _paths(item, f"{prefix}{key}.")


def _others():
    folders = [Path(package.__file__).parent for package in (logitpack, logitpack_compiler)]
    sources = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    variables = set(re.findall(r'"((?:LOGITPACK|NEURON)_[A-Z_]+)"', sources))
    yield "the environment", {"variables": sorted(variables)}
    yield "config.json", {"model types": sorted(MODEL_TYPES)}
    # lighteval needs an environment of its own, so this module is read rather than imported.
    module = ast.parse((folders[0] / "integrations" / "lighteval.py").read_text())
    for node in module.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef)]
            public = [name for name in methods if not name.startswith("_")]
            yield f"logitpack.integrations.lighteval.{node.name}", {"methods": public}
