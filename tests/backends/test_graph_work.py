"""How much the compiled graphs compute and move, counted in their HLO."""

import pytest

from logitpack.backends.compiled.graphs import HEAD_ROWS, Graphs
from logitpack.backends.interface import Bucket
from logitpack.loading import plan
from logitpack_compiler import costs
from logitpack_compiler.lowering import lower
from tests.support.models import tiny_checkpoint
from tests.support.shapes import config_folder

# By cache rows: `vector_elements` in release 0.1.0's graph of these two layers and 512 tokens.
RELEASED = {
    256: 203_855_872,
    1024: 292_329_472,
    2048: 410_294_272,
    4096: 646_223_872,
    8192: 1_118_083_072,
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = config_folder(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)
    config = plan(folder, backend="neuron", tp_degree=2)
    assert {rows for _, rows in config.layout.buckets + config.layout.extra_buckets} == {*RELEASED}
    return Graphs(config.model(), config.layout)


def test_a_long_job_on_t5_compiles_nothing_that_a_short_one_does_not():
    folder = tiny_checkpoint("t5", n_positions=512)
    assert plan(folder, backend="xla").layout.extra_buckets == ()


@pytest.mark.parametrize(("top_k", "most"), [(1, 8), (20, 30), (128, 30)])
def test_passes_over_the_logits(graphs, top_k, most):
    first, second = map(lower, graphs.reduce(512, top_k))
    assert first.code == second.code
    assert 4 < costs.count(first.code).vector_elements / (HEAD_ROWS * 128256 / 2) <= most


@pytest.mark.parametrize("rows", RELEASED)
def test_prefill_does_a_tenth_less_vector_work_than_the_first_release(graphs, rows):
    _, layers, _ = graphs.forward("prefill", Bucket(512, rows), 2)
    assert costs.count(lower(layers).code).vector_elements <= 0.9 * RELEASED[rows]
