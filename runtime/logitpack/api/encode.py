"""`Model.encode`."""

from typing import Any

from logitpack.api import Frontend
from logitpack.api.classify import Classifier
from logitpack.api.embed import Embedder
from logitpack.api.preprocess import Encoding
from logitpack.arguments import listed, one_of
from logitpack.arrays import Ids
from logitpack.errors import InputError


def encode(
    frontend: Frontend, given: Any, task: Any, prompt_name: Any, encoding: Encoding
) -> list[Ids]:
    items, frontend = listed("inputs", given), encoding.applied_to(frontend)
    length, side, inputs = encoding.truncate_to, encoding.truncation_side, frontend.inputs
    if one_of("task", task, ["generate", "embed", "classify"]) != "generate":
        steps = (Embedder if task == "embed" else Classifier)(frontend, prompt_name=prompt_name)
        return [tokens.ids for tokens in steps.tokens(items, encoding)]
    if prompt_name is not None:
        raise InputError('prompt_name is for the tasks "embed" and "classify"; leave it out')
    if length is None:
        return inputs.prompts(items, truncate=False)
    if side is None:
        return [ids[-length:] for ids in inputs.prompts(items)]
    return inputs.truncated(items, length, side, prompt=True)
