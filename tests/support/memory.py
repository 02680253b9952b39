"""Peak memory, on Linux. `ru_maxrss` will not do: a child process starts with its parent's."""

import re
from collections.abc import Callable
from pathlib import Path


def added_peak(work: Callable[[], object]) -> int:
    """How many bytes above its present size this process grows while `work` runs."""
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present size
    before = _peak()
    work()
    return _peak() - before


def _peak():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
