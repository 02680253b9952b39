import sys
from pathlib import Path

import pytest

from benchmarks.race.race import Rules, race
from benchmarks.workloads.workload import Workload
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint


@pytest.mark.slow
@on_standins(cores=2)
def test_transformers_neuronx_takes_turns_with_us_on_the_cores():
    sys.path.insert(0, str(Path(__file__).with_name("standins")))
    pairs = [("the cat", " sat on"), ("the dog ran in", " the rain"), ("hello", " world")]
    workload = Workload("pairs", "loglikelihood", [*pairs, ("the", " mat"), ("the cat", " ran")])
    options = {"backend": "neuron", "dtype": "float32", "tp_degree": 2, "max_length": 16}
    rules = Rules(peers=["neuronx-loop", "neuronx-all-logits"], repeats=1, batch_sizes=(3,))
    report = race(str(tiny_checkpoint("llama")), options | {"buckets": [16]}, [workload], rules)
    (found,) = report["workloads"]
    assert (report["absent"], found["failures"], found["differences"]) == ({}, {}, {})
    assert [each["contender"] for each in found["results"]] == ["logitpack", *rules.peers]
    assert found["peak_flops_per_second"] == 47.5e12
