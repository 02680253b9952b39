"""Finds the workloads behind a name."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.workloads import generated
from benchmarks.workloads.workload import Arguments, Kind, Workload, by_kind
from logitpack.errors import InputError, import_extra
from logitpack.jobs.corpus import Source
from logitpack.jobs.read import Dialect
from logitpack.jobs.rows import Columns

_FEWSHOT_SEED = 1234  # lm-eval's default
_Requests = Iterator[tuple[Kind, Arguments]]


def find(name: str, limit: int | None = None, include_path: Path | None = None) -> list[Workload]:
    """`name` is a generated shape, file or task. `limit` counts questions, rows or documents."""
    if name in generated.SHAPES:
        return [generated.as_text(name, limit)]
    if name == generated.GENERATION:
        return [generated.generation(limit)]
    path = Path(name)
    if path.is_file() or path.suffix or path.name != name:
        workloads = by_kind(path.name.split(".")[0], _from_file(path, limit))
    else:
        workloads = by_kind(name, _from_task(name, limit, include_path))
    if not workloads:
        raise InputError(f"{name} holds no requests")
    return workloads


def _from_file(path: Path, limit: int | None) -> _Requests:
    for row in islice(Source(path, Columns(), Dialect()).examples(), limit):
        if row.fault:
            raise InputError(f"{path}: {row.complaint}")
        if not all(isinstance(each, str) for each in (row.context, *row.targets)):
            raise InputError(f"{path}: {row.place}: the peers take text, not token ids")
        for target in row.targets:
            if row.kind == "text":
                yield "loglikelihood_rolling", (target,)
            else:
                yield "loglikelihood", (row.context, target)


def _from_task(name: str, limit: int | None, include_path: Path | None) -> _Requests:
    tasks = import_extra("lm_eval.tasks", "eval", "reading a task")
    manager = tasks.TaskManager(include_path=include_path, include_defaults=False)
    if name not in manager.all_tasks:  # only now index lm-eval's own, which takes seconds
        manager = tasks.TaskManager(include_path=include_path)
    if name not in manager.all_tasks:
        raise InputError(
            f"{name} is not a file, an lm-eval task (see --include-path), or one of "
            + ", ".join([*generated.SHAPES, generated.GENERATION])
        )
    random.seed(0)
    for task in manager.load(name)["tasks"].values():
        task.set_fewshot_seed(_FEWSHOT_SEED)
        task.build_all_requests(limit=limit)
        for instance in task.instances:
            if instance.request_type == "generate_until" and _samples(instance.args[1]):
                raise InputError(f"{name} samples, so answers cannot be compared; make it greedy")
            yield instance.request_type, instance.args


def _samples(options: dict[str, float]) -> bool:
    return bool(options.get("do_sample", options.get("temperature", 0) > 0))
