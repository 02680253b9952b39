"""Makes large imports quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make many objects and little garbage, so looking for it wastes a fifth of their time.

    The garbage collector is left as it was found.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This makes the new objects old at once. Two collections would otherwise walk them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
