"""What every benchmark writes: its figures as JSON, with the machine that gave them."""

import json
from pathlib import Path
from typing import Any

from benchmarks import machine
from logitpack.errors import InputError

VERSION = 1
Report = dict[str, Any]


def publish(benchmark: str, figures: dict[str, Any], path: Path | None) -> Report:
    report = {"version": VERSION, "benchmark": benchmark, "machine": machine.describe(), **figures}
    if path is not None:
        path.write_text(json.dumps(report, indent=1) + "\n")
    return report


def read(path: Path, benchmark: str) -> Report:
    try:
        report: Report = json.loads(path.read_text())
        if (report["version"], report["benchmark"]) == (VERSION, benchmark):
            return report
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} is not what `{benchmark} --json` writes in version {VERSION}")


def shown(value: Any, style: str) -> str:
    return "" if value is None else format(value, style)
