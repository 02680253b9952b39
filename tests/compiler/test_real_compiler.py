"""Every family's graphs through neuronx-cc, which needs no chip."""

import pytest

from logitpack.backends.compiled.binaries import all_graphs
from logitpack.loading import plan
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.neuronx_cc import NeuronxCc, is_whole_neff
from tests.support.configs import FAMILIES
from tests.support.models import tiny_checkpoint


@pytest.fixture(params=["real", "standin"])
def compiler(request):
    if request.param == "standin":
        request.getfixturevalue("compiler_calls")
    elif "standin" in (NeuronxCc().version or "standin"):
        pytest.skip("AWS's neuronx-cc is not installed")


@pytest.mark.parametrize(
    "family",
    [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_every_graph_compiles(family, compiler, tmp_path):
    """The usual builds must compile, so this goes round the fallbacks."""
    options = {"tp_degree": 2, "max_length": 64, "buckets": [128]}
    config = plan(tiny_checkpoint(family), backend="neuron", **options)
    programs = CompileCache(NeuronxCc(), tmp_path, config.identity).programs(
        all_graphs(config, generate=True)
    )
    assert all(is_whole_neff(program.code) for program in programs)
