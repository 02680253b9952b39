"""What the server takes on, and how it says no."""

MAX_LOGPROBS = 20  # alternatives per token
MAX_REPLY_NUMBERS = 2**24  # tokens and their alternatives
HELD_BODIES = 16  # The bodies of unanswered requests may take this many times the largest size.
UPLOAD_SECONDS = 60  # of silence within a body; without it, a stalled client would block shutdown


class Refusal(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param


def longer_model(needed: int) -> str:
    """The remedy for a request that needs a `max_length` of `needed`."""
    return f"serve with --max-length {needed}, if the model has that many positions"


def check_reply_size(tokens: int, alternatives: int = 0) -> None:
    """A reply is held in memory until it is sent, so this bounds what one request can take."""
    if tokens > (most := MAX_REPLY_NUMBERS // (alternatives + 1)):
        fewer = ", or for fewer alternatives" if alternatives else ""
        raise Refusal(
            413,
            f"the reply could hold {tokens} tokens, counting each sample; "
            f"ask for at most {most} at once{fewer}",
            "logprobs" if alternatives else "max_tokens",
        )
