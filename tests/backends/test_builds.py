"""Which source defines the graphs, how layers are grouped into them, and their safer builds."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from logitpack.backends.compiled.binaries import all_graphs
from logitpack.backends.compiled.builds import builds
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.compiled.stages import Layers
from logitpack.backends.config import graph_sources
from logitpack.loading import plan
from logitpack_compiler.lowering import lower
from tests.support.models import tiny_checkpoint
from tests.support.shapes import config_folder

SMALL = {"backend": "xla", "max_length": 48, "buckets": [16]}


def test_the_identity_covers_all_the_source_that_the_graphs_import():
    """A file that it left out could change a graph, and a warm start would run the old binary."""
    waiting = ["logitpack.backends.compiled.graphs", "logitpack.backends.compiled.builds"]
    covered, reached = graph_sources(), set()
    while waiting:
        module = waiting.pop()
        if module not in reached and module not in ("logitpack.arrays", "logitpack.errors"):
            reached.add(module)
            path = Path(find_spec(module).origin)
            assert path in covered
            waiting += re.findall(r"from (logitpack\.[\w.]+) import", path.read_text())
    assert "logitpack.backends.compiled.stages" in reached
    names = {path.name for path in covered}
    assert "config.py" in names  # It decides how the model is built.
    assert names.isdisjoint({"binaries.py", "check.py", "probe.py"})  # They cost no warm start.


def test_every_build_computes_what_its_graph_does():
    config = plan(tiny_checkpoint("llama", num_hidden_layers=3), **SMALL)
    generator = torch.Generator().manual_seed(0)

    def run(graph, table):
        weights = {name: table[port.name] for name, port in graph.weights.items()}
        inputs = tuple(table[port.name] for port in graph.inputs)
        outputs = torch.func.functional_call(graph.module, weights, inputs)
        return table | dict(zip((port.name for port in graph.outputs), outputs, strict=True))

    seen = set()
    for graph in all_graphs(config):
        table = {
            port.name: (2 * torch.rand(port.shape, generator=generator)).to(port.dtype)
            for port in (*graph.inputs, *graph.weights.values())
        }
        expected = run(graph, table)
        for name, parts in builds(graph, (), fixed_layers=False):
            found = table
            for part in parts:
                found = run(part, found)
            for port in graph.outputs:
                torch.testing.assert_close(found[port.name], expected[port.name])
            seen.add(name)
    assert {"2 layers to a binary", "no sorting", "each stage in a binary of its own"} <= seen


@pytest.mark.parametrize(
    ("family", "depth", "sizes"),
    [("llama", 32, {4}), ("llama", 30, {3}), ("llama", 7, {4, 3}), ("gemma2", 26, {2})],
)
def test_layers_are_grouped_so_that_they_share_binaries(family, depth, sizes, tmp_path):
    folder = config_folder(tmp_path, model_type=family, num_hidden_layers=depth, head_dim=128)
    graphs = all_graphs(plan(folder, **SMALL))
    stages = [stage for graph in graphs for stage in graph.module.stages]
    assert {len(stage.blocks) for stage in stages if isinstance(stage, Layers)} == sizes


@pytest.mark.slow
def test_llama_3_8b_needs_at_most_six_small_binaries_before_any_first_score(tmp_path):
    config = plan(config_folder(tmp_path), backend="neuron", tp_degree=2)
    graphs = Graphs(config.model(), config.layout)
    needed = set(graphs.first_needed(decode=False))
    assert len({lower(graph).code for graph in needed}) <= 4
    for bucket in config.layout.buckets:  # A long first request runs in all of them.
        needed.update(graphs.forward("prefill", bucket, None))
    assert len({lower(graph).code for graph in needed}) <= 6
    stages = [stage for graph in needed for stage in graph.module.stages]
    assert max(len(stage.blocks) for stage in stages if isinstance(stage, Layers)) == 4
