import sys

import pytest
import torch

from logitpack import Error
from logitpack.backends.devices.xla import XlaDevice
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.compiler import PlainHlo
from logitpack_compiler.errors import CompileError
from logitpack_compiler.graph import Port
from tests.compiler.graphs import all_reduce, graph_of, layer


@pytest.fixture
def cache(tmp_path):
    return CompileCache(PlainHlo(), tmp_path, "test")


@pytest.fixture
def device():
    return XlaDevice(1)


def test_devices_of_several_degrees_coexist_and_reduce_over_ranks(cache):
    def reduce(x):
        return all_reduce(x), all_reduce(x.bfloat16()), all_reduce(x, "max"), x * 2

    devices = {ranks: XlaDevice(ranks) for ranks in (1, 2, 24)}
    for ranks, device in devices.items():
        device.load(cache.programs([graph_of(reduce, torch.ones(3), replicas=ranks)]))
        device.write("in0", (torch.full([3], float(rank % 5)) for rank in range(ranks)))
    for ranks, device in devices.items():
        for _ in range(20):
            device.run("graph")
        held = [rank % 5 for rank in range(ranks)]
        for rank in range(ranks):
            results = [device.read(f"out{n}", rank)[0].item() for n in range(4)]
            assert results == [sum(held), sum(held), max(held), 2 * held[rank]]


def test_rows_are_written_into_a_cache_in_place(cache):
    device, rows, ids = XlaDevice(2), torch.ones(2, 3), torch.zeros(2).int()

    def commit(cache, ids, rows):
        return cache.index_copy_(0, ids.long(), rows)

    graph = graph_of(commit, torch.zeros(5, 3), ids, rows, outputs=["in0"], replicas=2)
    device.load(cache.programs([graph]))
    device.zero(graph.inputs[0])
    for step, places, held in [(1, [0, 3], [1, 0, 0, 1, 0]), (2, [3, 4], [1, 0, 0, 2, 2])]:
        device.write("in1", [torch.tensor(places).int()] * 2)
        device.write("in2", [rows * step, rows * -step])
        device.run("graph")
        assert device.read("in0", 0)[:, 0].tolist() == held
        assert device.read("in0", 1)[:, 0].neg().tolist() == held


def test_graphs_that_share_a_binary_use_their_own_weights_which_can_be_rewritten(cache, device):
    device.load(cache.programs([layer("first"), layer("second")]))
    assert cache.compilations == 1
    for name, gain in {"first.up": 1, "first.down": 2, "second.up": 1, "second.down": 4}.items():
        device.write(name, [torch.eye(4) * gain])
    device.write("hidden", [torch.ones(2, 4)])
    device.run("first")
    device.run("second")
    assert device.read("hidden", 0).unique().tolist() == [2 * 3]
    device.write("second.down", [torch.eye(4) * 8])
    device.run("second")
    assert device.read("hidden", 0).unique().tolist() == [2 * 3 * 5]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool]
)
def test_the_device_shares_no_memory_with_the_host(device, dtype):
    original = torch.arange(1024).view(32, 32).to(dtype)
    written = original.clone()
    device.write("x", [written])
    written.zero_()
    device.read("x", 0).zero_()
    assert torch.equal(device.read("x", 0), original)


def test_a_missing_or_misshapen_input_is_named(cache, device):
    device.load(cache.programs([graph_of(torch.exp, torch.ones(3))]))
    with pytest.raises(Error, match="reads in0, which nothing has written"):
        device.run("graph")
    for wrong in (Port("in0", (4,), torch.float32), Port("in0", (3,), torch.int32)):
        device.zero(wrong)
        with pytest.raises(Error, match=r"in0.*but the device holds"):
            device.run("graph")
    with pytest.raises(Error, match=r"no torch\.int64"):
        device.write("in0", [torch.arange(3)])
    device.close()
    device.close()


def test_a_graph_that_cannot_run_here_is_one_of_our_errors(cache, device):
    with pytest.raises(CompileError, match=r"cannot lower graph: aten\.cumsum"):
        device.load(cache.programs([graph_of(lambda x: x.cumsum(0), torch.ones(3))]))
    with pytest.raises(Error, match="is for 2 ranks"):
        device.load(cache.programs([graph_of(all_reduce, torch.ones(3), replicas=2)]))


def test_without_jax_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(Error, match=r"logitpack\[xla\]"):
        XlaDevice(1)
