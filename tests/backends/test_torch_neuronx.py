"""The torch-neuronx back end. Under `.ci/floor` the stand-in traces with the real torch-xla."""

import os
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers

import logitpack
from logitpack.backends.devices.neuron import NeuronDevice
from logitpack.backends.devices.torch_neuronx import TorchNeuronxDevice, Tracer
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.lowering import lower
from logitpack_compiler.store import Store
from tests.backends.neuron import graphs, parity
from tests.standins.instance import on_standins
from tests.support.configs import FAMILIES, VOCAB
from tests.support.models import reference_model, tiny_checkpoint

OPTIONS = {"backend": "torch-neuronx", "dtype": "float32", "max_length": 48, "buckets": [16]}
PAIRS = parity.branching_pairs(VOCAB, 48)
PROMPTS = [context for context, _ in PAIRS[:4]]
needs_torch_xla = pytest.mark.skipif(not find_spec("torch_xla"), reason="run by .ci/floor")


def ready_device(cache):
    device = TorchNeuronxDevice()
    look_up, store = cache.programs([graphs.look_up(1), graphs.store(1)])
    assert (bool(look_up.code), store.code) == (True, b"")
    device.load([look_up, store])
    device.write("table", [graphs.table()])
    device.write("ids", [graphs.ids(5, 0, 2)])
    assert graphs.works(device, 1)
    return device


def traces_made(cache_dir):
    ready_device(cache := CompileCache(Tracer(), cache_dir, "test"))
    return cache.compilations


@on_standins()
def test_a_model_matches_transformers_and_takes_new_weights():
    import torch_neuronx

    folder, other = tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1)
    with logitpack.load(folder, **OPTIONS) as model:
        assert model.backend == "torch-neuronx"
        parity.check_scores(model, folder, PAIRS)
        parity.check_logits(model, folder, PROMPTS[-1])
        parity.check_greedy_generation(model, folder, PROMPTS)
        model.update_weights(reference_model(other).state_dict())
        parity.check_scores(model, other, PAIRS)
    assert bool(find_spec("torch_xla")) == torch_neuronx.USES_TORCH_XLA


@needs_torch_xla
@pytest.mark.parametrize("family", [f for f in FAMILIES if f in transformers.CONFIG_MAPPING])
@on_standins()
def test_every_family_can_be_traced_by_torch_xla(family):
    folder = tiny_checkpoint(family)
    model = logitpack.load(folder, **OPTIONS)
    parity.check_scores(model, folder, PAIRS)
    parity.check_greedy_generation(model, folder, PROMPTS, tokens=3)


@on_standins(cores=4)
def test_it_claims_one_core_and_sends_weights_once(tmp_path):
    import torch_neuronx

    device = ready_device(cache := CompileCache(Tracer(), tmp_path, "test"))
    assert os.listdir(os.environ["STANDIN_LOCKS"]) == ["core0"]
    assert "NEURON_RT_NUM_CORES" not in os.environ
    before = torch_neuronx.bytes_sent
    device.run("look_up")
    assert torch_neuronx.bytes_sent - before == graphs.IDS.nbytes
    with pytest.raises(CompileError, match="tp_degree=1"):
        cache.programs([graphs.look_up(2, "split")])
    with pytest.raises(logitpack.Error, match="another process"):
        NeuronDevice(1)


@on_standins()
def test_traces_are_cached_and_failures_are_not(tmp_path):
    tempfile.tempdir = str(tmp_path)
    os.environ["STANDIN_TRACE_FAILS"] = "70"
    with pytest.raises(
        CompilerFailed, match=r"cannot compile look_up: .* in /.*failed with 70"
    ) as failure:
        traces_made(tmp_path)
    assert "[HBMUsage]" in failure.value.log
    del os.environ["STANDIN_TRACE_FAILS"]
    assert [traces_made(tmp_path) for _ in range(2)] == [1, 0]

    [binary] = Store(tmp_path).binaries.iterdir()
    binary.write_bytes(binary.read_bytes()[:-9])
    assert traces_made(tmp_path) == 1

    os.environ["LOGITPACK_NO_COMPILE"] = "1"
    assert traces_made(tmp_path) == 0
    os.environ["NEURON_CC_FLAGS"] = "--optlevel=2"
    with pytest.raises(CompileError, match="LOGITPACK_NO_COMPILE"):
        traces_made(tmp_path)


@on_standins(STANDIN_CC_VERSION="2.26.6360.0")
def test_a_trace_has_a_report_and_a_warning_with_a_remedy_that_it_can_use(tmp_path):
    for path in (os.environ["PATH"], os.environ["PATH"], ""):  # It is traced, and then cached.
        os.environ["PATH"] = path
        cache = CompileCache(Tracer(), tmp_path, "test")
        with mock.patch("logitpack_compiler.cache._log.warning") as warn:
            traced, on_host = cache.programs([graphs.look_up(1), graphs.store(1)])
        [warning] = (call.args[1] for call in warn.call_args_list if "2.26.6360" in str(call))
        assert "prefer the neuron back end" in warning
        assert "upgrade" not in warning
        assert (cache.report(traced), cache.report(on_host)) == ((2048, 0.25, 2), None)


@on_standins(STANDIN_CC_VERSION="2.26.6360.0")
def test_a_trace_has_the_key_that_release_77e7ba6_gave_it(tmp_path):
    """That release stored this graph under this key, given the same fixed HLO."""
    key = "e07bb528d3bed59fdb458a771ec7ef912b3baea41a0d94b0de82c82473b2c384"
    graph = graphs.look_up(1)
    Store(tmp_path).put(key, b"a trace")
    lowered = replace(lower(graph), code=b"HLO")
    with mock.patch("logitpack.backends.devices.torch_neuronx.lower", return_value=lowered):
        [found] = CompileCache(Tracer(), tmp_path, "a later release").programs([graph])
    assert (found.code, found.inputs) == (b"a trace", graph.arguments)


class Doubled(graphs.LookUp):
    def forward(self, ids):
        return (self.table.index_select(0, ids) * 2,)


class NotLowered(graphs.LookUp):
    def forward(self, ids):
        return (self.table.index_select(0, ids).atan(),)


@on_standins()
def test_a_trace_is_found_by_what_it_computes(tmp_path):
    def compilations(identity, graph, function):
        cache, device = CompileCache(Tracer(), tmp_path, identity), TorchNeuronxDevice()
        device.load(cache.programs([graph]))
        device.write("table", [graphs.table()])
        device.write("ids", [graphs.ids(5, 0, 2)])
        device.run(graph.name)
        assert device.read("rows", 0).allclose(function(graphs.expected_rows(1)))
        return cache.compilations

    plain = graphs.look_up(1)
    assert compilations("first", plain, torch.clone) == 1
    assert compilations("second", graphs.look_up(1, "renamed"), torch.clone) == 0
    assert compilations("third", replace(plain, module=Doubled(1)), lambda rows: rows * 2) == 1
    exotic = replace(plain, module=NotLowered(1))
    assert [compilations("fourth", exotic, torch.atan) for _ in range(2)] == [1, 0]
    with mock.patch(
        "logitpack.backends.devices.torch_neuronx.lower", side_effect=AssertionError("exported")
    ):
        assert compilations("second", graphs.look_up(1, "renamed"), torch.clone) == 0


@pytest.mark.skipif(find_spec("torch_neuronx") is not None, reason="it is installed")
def test_without_torch_neuronx_the_error_says_what_to_install():
    with pytest.raises(logitpack.Error, match=r"logitpack\[torch-neuronx\]"):
        TorchNeuronxDevice()
