"""What the operating system says of this machine and this process."""

import os
import platform
import re
import resource
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES: tuple[str, ...] = (
    "logitpack",
    "torch",
    "transformers",
    "lm-eval",
    "neuronx-cc",
    "transformers-neuronx",
)
_PACKAGES += ("llama-cpp-python", "openvino", "onnxruntime", "sentence-transformers")


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": _field("/proc/cpuinfo", "model name") or platform.machine(),
        "cpus": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def peak_memory() -> int:
    """The most resident bytes of this process, since it began or `reset_peak_memory`."""
    if peak := _field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_memory() -> int:
    """The bytes that this process holds now. Away from Linux it is the most that it has held."""
    held = _field("/proc/self/status", "VmRSS")
    return int(held.split()[0]) * 1024 if held else peak_memory()


def reset_peak_memory() -> None:
    """Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _field(path: str, name: str) -> str | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE):
            return found[1]
    return None
