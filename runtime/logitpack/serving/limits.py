"""What the server takes on, and how it says no."""

from dataclasses import dataclass

MAX_LOGPROBS = 20  # alternatives per token
MAX_REPLY_LOGPROBS = 2**24
UPLOAD_SECONDS = 60  # of silence within a body; without it, a stalled client would block shutdown


@dataclass(frozen=True)
class Limits:
    body_mib: int = 32
    prompts: int = 2048  # in one request, with each sample counted
    queue: int = 16384  # prompts of all unanswered requests


class Refusal(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param
