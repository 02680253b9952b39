"""Runs a job on files with `--ray`: each file is one item of a Ray Dataset."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from filelock import FileLock

import logitpack
from logitpack.errors import Error, import_extra
from logitpack.integrations.ray import Models, actor_options, actor_resources, workers_that_fit
from logitpack.jobs.resume import Folder
from logitpack.jobs.rows import Columns
from logitpack.jobs.run import Job, Runner, Summary
from logitpack.jobs.tasks import Advance, Task


def check_on_ray(job: Job, advance: Advance) -> None:
    """Read the job's files through, each on whichever node is free."""
    ray = import_extra("ray", "ray", "--ray")
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False, logging_level=logging.WARNING)
        except ConnectionError:
            raise Error("no Ray cluster was found; run `ray start`, or set RAY_ADDRESS") from None
        import_extra("ray.data", "ray", "--ray")
        logging.getLogger("ray.data").setLevel(logging.ERROR)  # Importing it has set the level.
    for _ in _map_outputs(job, _check_file):
        advance(1)


def run_on_ray(job: Job, models: Models, workers: int | None, advance: Advance) -> Summary:
    """Each actor reads, scores and writes one file at a time."""
    ray, ray_data = (import_extra(name, "ray", "--ray") for name in ("ray", "ray.data"))
    needs, models = actor_resources(ray, models)
    workers = workers or workers_that_fit(needs, ray.cluster_resources(), spare_cpus=0)
    options = actor_options(ray_data, min(workers, len(job.outputs)), needs)
    glued = [each.shard for each in job.outputs if each.shard.first_glued][:1]
    arguments = job.task, job.sources[0].columns, models, job.folder, glued
    before = [each.record.done.rows if each.record else 0 for each in job.outputs]
    counts = Counter[str]()
    for index, summary in _map_outputs(job, _FileScorer, fn_constructor_args=arguments, **options):
        counts.update(summary.counts)
        advance(getattr(job.outputs[index].shard.end, "rows", 0) - before[index])
    return Summary(counts, summary.infos)


def _map_outputs(job: Job, function: Any, **options: Any) -> Iterator[tuple[int, Any]]:
    """Send each output to `function`, and replace it with the one that comes back."""
    ray_data = import_extra("ray.data", "ray", "--ray")
    items = [{"index": at, "output": pickle.dumps(each)} for at, each in enumerate(job.outputs)]
    dataset = ray_data.from_items(items, override_num_blocks=len(items))
    dataset.context.enable_progress_bars = False  # The command has a bar of its own.
    for item in dataset.map(function, **options).iter_rows():
        if isinstance(outcome := pickle.loads(item["outcome"]), Exception):
            raise outcome
        job.outputs[item["index"]], result = outcome
        yield item["index"], result


def _with_output(item: dict[str, Any], work: Callable[[Any], Any]) -> dict[str, Any]:
    """Our own errors come back as values, so that the user gets one line and no traceback."""
    output = pickle.loads(item["output"])
    try:
        outcome: Any = output, work(output)
    except FileNotFoundError as error:
        outcome = Error(f"{error}; every node must mount the same folders")
    except (Error, OSError) as error:
        outcome = error
    return {"index": item["index"], "outcome": pickle.dumps(outcome)}


def _check_file(item: dict[str, Any]) -> dict[str, Any]:
    return _with_output(item, lambda output: output.check())


class _FileScorer:
    def __init__(
        self, task: Task, columns: Columns, models: Models, folder: Folder, glued: list[Any]
    ) -> None:
        self._task, self._columns, self._models = task, columns, models
        self._folder, self._glued = folder, glued

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        return _with_output(item, self._score)

    @cached_property
    def _runner(self) -> Runner:
        loaded = [logitpack.load(name, **options) for name, options in self._models]
        runner = Runner(self._task, self._columns, loaded)
        runner.start(self._glued, self._folder)
        return runner

    def _score(self, output: Any) -> Summary:
        """If an actor dies, Ray gives its file to another, which goes on from the last batch."""
        runner, lock = self._runner, output.record_path.with_suffix(".lock")
        with FileLock(lock):  # An actor that Ray has given up on may still be writing.
            summary = runner.run([output], lambda _: None)
            lock.unlink()
        output.shard.task = self._task  # The runner's may hold a model.
        return summary._replace(tokenizer=None)
