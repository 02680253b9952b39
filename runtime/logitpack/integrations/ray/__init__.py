"""Scores a Ray Dataset on several machines, with one model per actor."""

import hashlib
import json
import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import logitpack
from logitpack.errors import InputError, import_extra
from logitpack.integrations.ray.resources import actor_options, needs_of_all, workers_that_fit
from logitpack.jobs import BATCH_ROWS
from logitpack.jobs.arrow import to_fields
from logitpack.jobs.rows import Columns, Request, Row
from logitpack.jobs.tasks import Scoring

__all__ = ["score_dataset"]

_ORDER = "__logitpack_order"  # the sort key: a column that is dropped before scoring
_ORDER_PREFIX = 256  # characters
_BLOCKS_PER_WORKER = 4  # so that workers finish at about the same time


def score_dataset(
    dataset: Any,
    model: str | os.PathLike[str],
    *,
    workers: int | None = None,
    resources: dict[str, float] | None = None,
    context_column: str | None = None,
    continuation_column: str | None = None,
    choices_column: str | Sequence[str] = (),
    text_column: str | None = None,
    join: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    output_key: str = "score",
    tokens: bool = False,
    top_logprobs: int = 0,
    entropy: bool = False,
    bos_per_window: bool = False,
    add_eos: bool | None = None,
    skip_invalid: bool = False,
    batch_rows: int = BATCH_ROWS,
    **load_options: Any,
) -> Any:
    """The rows of `dataset`, each with its score, grouped by context and not in their old order.

    Rows and options are those of `logitpack score`, and `load_options` go to `logitpack.load`.
    `resources` is what each actor reserves, by Ray's names. By default it is the NeuronCores or
    the GPU that the model needs. `workers` defaults to as many as the cluster can hold.
    """
    ray = import_extra("ray", "ray", "Scoring on Ray")
    ray_data = import_extra("ray.data", "ray", "Scoring on Ray")
    if not isinstance(dataset, ray_data.Dataset):
        raise InputError(f"expected a ray.data.Dataset, not {type(dataset).__name__}")
    for name, value in (("workers", workers), ("batch_rows", batch_rows)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
    choices = (choices_column,) if isinstance(choices_column, str) else tuple(choices_column)
    named = context_column, continuation_column, choices, text_column
    columns = Columns(*named, join=join, template_kwargs=json.dumps(chat_template_kwargs or {}))
    scoring = Scoring(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        tokens=tokens,
        top_logprobs=top_logprobs,
        entropy=entropy,
        bos_per_window=bos_per_window,
        add_eos=add_eos,
    )
    if not (names := dataset.columns()):
        return dataset
    columns.find(tuple(names))
    if output_key in names:
        raise InputError(f"the dataset already has {output_key!r}; choose another output_key")

    cluster = ray.cluster_resources()
    needs, [(model, load_options)] = needs_of_all(ray, [(os.fspath(model), load_options)])
    needs |= resources or {}
    workers = workers or workers_that_fit(needs, cluster)

    keyed = dataset.map_batches(
        _with_order, fn_args=(columns, scoring), batch_format="pyarrow", batch_size=batch_rows
    ).materialize()
    rows = keyed.count()
    blocks = max(math.ceil(rows / batch_rows), min(workers * _BLOCKS_PER_WORKER, rows), 1)
    # The sort keeps equal keys in one block, and an actor takes a whole block at a time.
    grouped = keyed.repartition(blocks).sort(_ORDER)
    # Actors hold their CPUs from the start of a run to its end. If they hold them all, a sort or
    # a write in the same run waits for ever, so each step then gets a run of its own.
    takes_every_cpu = cluster.get("CPU", 0) - workers * needs["CPU"] < 1
    scored = (grouped.materialize() if takes_every_cpu else grouped).map_batches(
        _Scorer,
        fn_constructor_args=(model, load_options, columns, scoring),
        batch_format="pyarrow",
        batch_size=None,
        **actor_options(ray_data, workers, needs),
    )
    return scored.materialize() if takes_every_cpu else scored


def _with_lists(value: Any) -> Any:
    """Arrow does not take NumPy arrays of two dimensions."""
    if isinstance(value, dict):
        return {key: _with_lists(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def _requests(block: pa.Table, columns: Columns) -> Iterator[Request]:
    """A Dataset's rows have no numbers, so each is named by an excerpt."""
    for fields in to_fields(block):
        yield columns.request(Row(f"the row {reprlib.repr(fields)}", fields, origin="arrow"))


def _with_order(block: pa.Table, columns: Columns, scoring: Scoring) -> pa.Table:
    """Add the sort key: the start of the context, which groups similar ones, then its digest.

    The digest lets contexts with the same long start spread over several blocks.
    """
    keys = []
    for request in _requests(block, columns):
        scoring.check(request)
        text = str(request.context or request.targets)
        keys.append(text[:_ORDER_PREFIX] + hashlib.sha256(text.encode()).hexdigest()[:16])
    return block.append_column(_ORDER, pa.array(keys, pa.string()))


class _Scorer:
    def __init__(
        self,
        model: str,
        options: dict[str, Any],
        columns: Columns,
        scoring: Scoring,
    ) -> None:
        self._model = logitpack.load(model, **options)
        self._columns = columns
        self._task = scoring.for_model(self._model)

    def __call__(self, block: pa.Table) -> pa.Table:
        block = block.drop_columns(_ORDER)
        scores = [
            _with_lists(self._task.result(scored, self._model))
            for batch in self._task.batches(_requests(block, self._columns))
            for scored in self._task.run(self._model, batch)
        ]
        column = pa.array(scores, self._task.arrow_type(self._columns.match(block.column_names)))
        return block.append_column(self._task.key, column)
