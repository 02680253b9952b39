"""The HTTP server behind `logitpack serve`.

Its modules need the `serve` extra. This file does not, so that the command can show the defaults.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_mib: int = 32
    prompts: int = 2048  # in one request, with each sample counted
    queue: int = 16384  # prompts of all unanswered requests
    logprobs: int = 100  # alternatives for each token


@dataclass(frozen=True)
class Settings:
    """What the operator may change about the answers."""

    model_name: str | None = None  # By default it is the checkpoint's.
    tempers_prompt_logprobs: bool = False
    decision_template: str | None = None  # The Jinja source of the prompt of /v1/decisions.
    truncates: bool = False  # Inputs to embed, rerank or classify are cut to fit, unasked.
