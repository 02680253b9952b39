"""What each actor reserves, and how many actors fit in a cluster."""

import os
from collections.abc import Sequence
from typing import Any

from logitpack.arguments import one_of
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.chips import CHIPS, INF2, Hardware
from logitpack.errors import Error, InputError

_PATHS = ("adapter", "tokenizer", "cache_dir")
_SETTINGS = ("LOGITPACK_CACHE_DIR", "LOGITPACK_NO_COMPILE")

Models = list[tuple[str, dict[str, Any]]]  # each one's name, and its keywords for `load`


def actor_options(ray_data: Any, workers: int, needs: dict[str, float]) -> dict[str, Any]:
    return {
        "compute": ray_data.ActorPoolStrategy(size=workers),
        "num_cpus": needs["CPU"],
        "num_gpus": needs.get("GPU", 0),
        "resources": {name: each for name, each in needs.items() if name not in ("CPU", "GPU")},
        "runtime_env": {"env_vars": {n: os.environ[n] for n in _SETTINGS if n in os.environ}},
    }


def needs_of_all(ray: Any, models: Models) -> tuple[dict[str, float], Models]:
    """What an actor reserves to hold all of `models`, which share a GPU but no NeuronCore."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs: dict[str, float] = {}
    placed = []
    for name, options in models:
        # An actor has a working folder of its own.
        paths = {key: _absolute(options[key]) for key in _PATHS if key in options}
        own, options = _needs(_absolute(name), options | paths, ray.cluster_resources(), nodes)
        cores = needs.get("neuron_cores", 0) + own.get("neuron_cores", 0)
        needs |= own | ({"neuron_cores": cores} if cores else {})
        placed.append((_absolute(name), options))
    return needs, placed


def _absolute(name: Any) -> Any:
    is_path = isinstance(name, str | os.PathLike) and os.path.exists(name)
    return os.path.abspath(name) if is_path else name


def _needs(
    model: str,
    options: dict[str, Any],
    cluster: dict[str, float],
    nodes: Sequence[dict[str, float]] = (),
) -> tuple[dict[str, float], dict[str, Any]]:
    """What one actor reserves, and `load`'s keywords with the back end and device chosen."""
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
    can = BACKENDS[one_of("backend", options["backend"], list(BACKENDS))]
    if can.on_neuron_cores and can.tensor_parallel:
        # An actor's cores are on one node. Ray does not name the chip, but only trn1 has 32 cores.
        cores = int(max(node.get("neuron_cores", 0) for node in nodes or [cluster]))
        chip = next((each for each in CHIPS.values() if each.most_cores >= cores), INF2)
        hub, hardware = Hub(options.get("token")), Hardware(chip, cores)
        layout = plan(model, hub=hub, hardware=hardware, **options).layout
        options["tp_degree"] = needs["neuron_cores"] = layout.tp_degree
    elif can.on_neuron_cores:
        needs["neuron_cores"] = 1
    elif not can.compiles:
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
