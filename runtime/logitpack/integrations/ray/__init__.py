"""Scores a Ray Dataset on several machines, with one model per actor."""

import hashlib
import json
import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import logitpack
from logitpack.arguments import one_of
from logitpack.backends.hardware import BACKENDS, CHIPS, INF2, Hardware
from logitpack.errors import Error, InputError, import_extra
from logitpack.jobs import BATCH_ROWS
from logitpack.jobs.arrow import to_fields
from logitpack.jobs.pairs import PairColumns
from logitpack.jobs.rows import Columns, Example, Row
from logitpack.jobs.tasks.scoring import Scoring
from logitpack.options import LOAD_OPTIONS

__all__ = ["score_dataset"]

_ORDER = "__logitpack_order"  # the sort key: a column that is dropped before scoring
_ORDER_PREFIX = 256  # characters
_BLOCKS_PER_WORKER = 4  # With several blocks each, workers finish at about the same time.
_PATH_OPTIONS = [name for name, option in LOAD_OPTIONS.items() if option.flag_type is Path]
_NAME_OPTIONS = ["adapter", "tokenizer"]  # Each is a hub id or a path.
_PASSED_VARIABLES = ("LOGITPACK_CACHE_DIR", "LOGITPACK_NO_COMPILE")

Models = list[tuple[str, dict[str, Any]]]  # each one's name, and its keywords for `load`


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
    query_column: str | None = None,
    document_column: str | Sequence[str] = (),
    join: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    output_key: str = "score",
    tokens: bool = False,
    top_logprobs: int = 0,
    entropy: bool = False,
    bos_per_window: bool = False,
    add_eos: bool | None = None,
    truncate: bool = False,
    skip_invalid: bool = False,
    batch_rows: int = BATCH_ROWS,
    **load_options: Any,
) -> Any:
    """Score a Ray Dataset. Each row gains the `score` column of `logitpack score`.

    The whole dataset is read and checked at once. Rows are then sorted into blocks, so that one
    actor gets all those with the same context, and they come back in that order. If an actor dies,
    another scores its block again. Scoring starts when the result is read or written, unless the
    actors take every CPU of the cluster: in that case it is done before this returns.

    - `model` is a hub id, or a folder that has the same path on every node.
    - `workers` is the number of actors. By default it is as many as fit, with one CPU left free.
    - `resources` is what each actor reserves, such as `{"CPU": 8}`. It overrides the defaults by
      name, and those are one CPU and the NeuronCores or the GPU that the model needs.
    - The other named options are those of `logitpack score`. `choices_column` and `document_column`
      may be lists.
    - `load_options` go to `logitpack.load` in each actor. `dp_degree` above 1 and
      `pretrained=False` are refused.
    """
    ray = import_extra("ray", "ray", "Scoring on Ray")
    ray_data = import_extra("ray.data", "ray", "Scoring on Ray")
    if not isinstance(dataset, ray_data.Dataset):
        raise InputError(f"expected a ray.data.Dataset, not {type(dataset).__name__}")
    for name, value in (("workers", workers), ("batch_rows", batch_rows)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
    columns = PairColumns(
        context=context_column,
        continuation=continuation_column,
        choices=_names(choices_column),
        text=text_column,
        query=query_column,
        documents=_names(document_column),
        join=join,
        template_kwargs=json.dumps(chat_template_kwargs or {}),
    )
    scoring = Scoring(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        tokens=tokens,
        top_logprobs=top_logprobs,
        entropy=entropy,
        bos_per_window=bos_per_window,
        add_eos=add_eos,
        join=join,
        reranks=columns.names_pair,
        truncate=truncate,
    )
    if not (names := dataset.columns()):
        return dataset
    columns.find(tuple(names))
    if output_key in names:
        raise InputError(f"the dataset already has {output_key!r}; choose another output_key")

    cluster = ray.cluster_resources()
    needs, [(model, load_options)] = actor_resources(ray, [(os.fspath(model), load_options)])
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


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _with_lists(value: Any) -> Any:
    """Arrow does not take NumPy arrays of two dimensions."""
    if isinstance(value, dict):
        return {key: _with_lists(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def _examples(block: pa.Table, columns: Columns) -> Iterator[Example]:
    """A Dataset's rows have no numbers, so each is named by an excerpt."""
    for fields in to_fields(block):
        yield columns.parse(Row(f"the row {reprlib.repr(fields)}", fields, origin="arrow"))


def _with_order(block: pa.Table, columns: Columns, scoring: Scoring) -> pa.Table:
    """Add the sort key: the start of the context, which groups similar ones, then its digest.

    The digest lets contexts with the same long start spread over several blocks.
    """
    keys = []
    for example in _examples(block, columns):
        scoring.check(example)
        text = str(example.context or example.targets)
        keys.append(text[:_ORDER_PREFIX] + hashlib.sha256(text.encode()).hexdigest()[:16])
    return block.append_column(_ORDER, pa.array(keys, pa.string()))


class _Scorer:
    def __init__(
        self, model: str, options: dict[str, Any], columns: Columns, scoring: Scoring
    ) -> None:
        self._model = logitpack.load(model, **options)
        self._columns = columns
        self._task = scoring.for_model(self._model)

    def __call__(self, block: pa.Table) -> pa.Table:
        block = block.drop_columns(_ORDER)
        scores = [
            _with_lists(self._task.result(scored, self._model))
            for batch in self._task.batches(_examples(block, self._columns))
            for scored in self._task.run(self._model, batch)
        ]
        column = pa.array(scores, self._task.arrow_type(self._columns.match(block.column_names)))
        return block.append_column(self._task.key, column)


def actor_options(ray_data: Any, workers: int, needs: dict[str, float]) -> dict[str, Any]:
    variables = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
    return {
        "compute": ray_data.ActorPoolStrategy(size=workers),
        "num_cpus": needs["CPU"],
        "num_gpus": needs.get("GPU", 0),
        "resources": {name: each for name, each in needs.items() if name not in ("CPU", "GPU")},
        "runtime_env": {"env_vars": variables},
    }


def actor_resources(ray: Any, models: Models) -> tuple[dict[str, float], Models]:
    """What an actor reserves to hold all of `models`, which share a GPU but no NeuronCore.

    The models come back with absolute paths, and with their back ends and devices chosen.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs: dict[str, float] = {}
    placed = []
    for name, options in models:
        # An actor has a working folder of its own.
        paths = {key: _absolute(options[key]) for key in _PATH_OPTIONS if options.get(key)}
        paths |= {key: _hub_id_or_path(options[key]) for key in _NAME_OPTIONS if key in options}
        name = _hub_id_or_path(name)
        own, options = _model_resources(name, options | paths, ray.cluster_resources(), nodes)
        if "neuron_cores" in own:
            own["neuron_cores"] += needs.get("neuron_cores", 0)
        needs |= own
        placed.append((name, options))
    return needs, placed


def _absolute(path: Any) -> Any:
    """A path in the home folder stays so, since each node has its own."""
    return path if os.fspath(path).startswith("~") else os.path.abspath(path)


def _hub_id_or_path(name: Any) -> Any:
    is_path = isinstance(name, str | os.PathLike) and os.path.exists(name)
    return os.path.abspath(name) if is_path else name


def _model_resources(
    model: str,
    options: dict[str, Any],
    cluster: dict[str, float],
    nodes: Sequence[dict[str, float]] = (),
) -> tuple[dict[str, float], dict[str, Any]]:
    """What one actor reserves, and `load`'s keywords with the back end and device chosen."""
    # Tasks that only sort rows import this module too, and must not wait for torch.
    from logitpack.checkpoints.location import Hub
    from logitpack.loading import plan

    if options.get("dp_degree", 1) not in (1, "auto"):
        raise InputError("on Ray each actor is one replica; use workers= in place of dp_degree=")
    if not options.get("pretrained", True):
        raise InputError(
            "with pretrained=False each actor would draw different weights; "
            "save one random model with transformers, and score with that folder"
        )
    options = options | {"dp_degree": 1}
    if options.get("backend", "auto") == "auto":
        options["backend"] = "neuron" if cluster.get("neuron_cores") else "torch"
    needs: dict[str, float] = {"CPU": 1}
    capabilities = BACKENDS[one_of("backend", options["backend"], list(BACKENDS))]
    if capabilities.on_neuron_cores and capabilities.tensor_parallel:
        # An actor's cores are on one node. Ray does not name the chip, but only trn1 has 32 cores.
        cores = int(max(node.get("neuron_cores", 0) for node in nodes or [cluster]))
        chip = next((each for each in CHIPS.values() if each.most_cores >= cores), INF2)
        hub, hardware = Hub(options.get("token")), Hardware(chip, cores)
        layout = plan(model, hub=hub, hardware=hardware, **options).layout
        options["tp_degree"] = needs["neuron_cores"] = layout.tp_degree
    elif capabilities.on_neuron_cores:
        needs["neuron_cores"] = 1
    elif not capabilities.compiles:
        if options.get("device") is None:
            options["device"] = "cuda" if cluster.get("GPU") else "cpu"
        if str(options["device"]).startswith("cuda"):
            needs["GPU"] = 1
    return needs, options


def workers_that_fit(
    needs: dict[str, float], cluster: dict[str, float], spare_cpus: int = 1
) -> int:
    for name, amount in needs.items():
        if amount > cluster.get(name, 0):
            raise Error(
                f"each actor needs {amount:g} of {name}, and the cluster has "
                f"{cluster.get(name, 0):g}; add nodes, or pass workers= to wait for them"
            )
    # A Dataset needs a CPU for sorting, and for whatever reads the result.
    spare = cluster | {"CPU": cluster.get("CPU", 0) - spare_cpus}
    return max(min(int(spare[name] // amount) for name, amount in needs.items() if amount), 1)
