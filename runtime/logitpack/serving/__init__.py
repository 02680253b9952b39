"""The HTTP server behind `logitpack serve`.

Its modules need the `serve` extra. This file does not, so that the command can show the defaults.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_mib: int = 32
    prompts: int = 2048  # in one request, with each sample counted
    queue: int = 16384  # prompts of all unanswered requests
