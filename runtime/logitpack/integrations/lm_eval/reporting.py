"""What a run tells its user: progress, the request at fault, and what bears on its numbers."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lm_eval.api.instance import Instance
from tqdm import tqdm

from logitpack.errors import Error

# Each follows "3 of 10 requests".
_WARNINGS = {
    "truncated": "lost the start of their context, to fit max_length={max_length}, as in hf",
    "shortened": "stopped generating at max_length={max_length}, where hf would have gone on",
    "lost_text": "have a token that spans the join of context and continuation, so that some of "
    "their text is lost, as in hf; put a space at the join",
    "rescued": "would stop hf, which finds no tokens in one of their halves; they were split as "
    "logitpack's `score` splits text",
}


class Report:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(_WARNINGS, 0)

    def note(self, total: int, max_length: int, **counts: int) -> None:
        for name, count in counts.items():
            self.counts[name] += count
            if count:
                text = _WARNINGS[name].format(max_length=max_length)
                warnings.warn(f"{count} of {total} requests {text}", stacklevel=3)


@contextmanager
def naming(requests: Sequence[Instance]) -> Iterator[None]:
    """Make errors name the task and the document, which the user can look up."""
    try:
        yield
    except Error as error:
        if error.request is None or not getattr(requests[error.request], "task_name", None):
            raise
        request = requests[error.request]
        where = f"task {request.task_name}, document {request.doc_id}"
        raise type(error)(f"{where}: {error.reason}") from None


def progress(method: str, total: int, disable: bool) -> Any:
    return tqdm(total=total, desc=f"Running {method} requests", disable=disable)
