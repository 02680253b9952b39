"""How much of the host's memory a process may use."""

import contextlib
from pathlib import Path

import psutil

# These hold a container's limit, in versions 2 and 1 of Linux's control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    return within_container_limit(psutil.virtual_memory().available)


def within_container_limit(size: int) -> int:
    """`size` bytes, or the memory limit of this container, which psutil does not know of."""
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or it says "max".
            size = min(size, int(Path(path).read_text()))
    return size
