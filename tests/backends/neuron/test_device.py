import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from logitpack import Error
from logitpack.backends.devices.libnrt import Slot
from logitpack.backends.devices.neuron import NeuronDevice, match_slots
from logitpack_compiler.graph import Port, Program
from tests.backends.neuron import graphs
from tests.backends.neuron.graphs import IDS, ROWS, TABLE, ids, ready_device, table, works
from tests.standins.instance import bytes_in_use, on_standins


@pytest.mark.parametrize("ranks", [1, 2, 24])
@on_standins(cores=24)
def test_every_rank_gets_the_sum_and_closing_frees_everything(ranks):
    device = ready_device(ranks)
    assert works(device, ranks)
    device.close()
    device.close()
    assert [bytes_in_use(core) for core in range(ranks)] == [0] * ranks
    with pytest.raises(Error, match="closed"):
        device.run("look_up")


@on_standins(STANDIN_ALIAS_SUFFIX=".must_alias_input")
def test_graphs_share_tensors_by_name_and_update_them_in_place():
    device = ready_device(2)
    device.load(graphs.programs(graphs.store(2), graphs.look_up(2, "longer", count=5)))
    device.write("rows", [torch.full((3, 4), 1.0), torch.full((3, 4), 2.0)])
    device.run("store")
    device.write("ids", [ids(5, 4, 2, 1, 0)] * 2)
    device.run("longer")
    assert device.read("rows", 1)[:, 0].tolist() == [3, 132, 3, 108, 3]
    with pytest.raises(Error, match=r"look_up reads .*ids.*\(3,\).* holds .*\(5,\)"):
        device.run("look_up")


@on_standins()
def test_equal_graphs_load_one_binary_with_their_own_weights():
    device = ready_device(1)
    before = bytes_in_use(0)
    device.load(graphs.programs(graphs.look_up(1, "other", table="other_table")))
    assert bytes_in_use(0) - before == TABLE.nbytes
    with pytest.raises(Error, match=r"other_table.* holds None"):
        device.run("other")
    device.write("other_table", [table(7).T.contiguous().T])  # not contiguous
    device.run("other")
    assert device.read("rows", 0).equal(table(7)[[5, 0, 2]])
    assert works(device, 1)


@on_standins()
def test_two_devices_take_turns_on_the_same_cores():
    first, second = ready_device(2), ready_device(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda d: all(works(d, 2) for _ in range(30)), [first, second]))
    both = bytes_in_use(0)
    del first  # dropped without being closed
    gc.collect()
    third = ready_device(2)
    assert bytes_in_use(0) == both
    third.close()
    assert works(second, 2)
    with pytest.raises(Error, match=r"started Neuron .* tp_degree=2.* another process"):
        NeuronDevice(1)


@on_standins()
def test_host_memory_stays_near_one_shard_while_writing():
    def own_memory():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "RssAnon" in line)

    def shards():
        for _ in range(2):
            peaks.append(own_memory())
            yield torch.ones(shard_bytes // 4)

    shard_bytes, peaks = 40 << 20, []
    device = NeuronDevice(2)
    for number in range(4):
        device.write(f"weight{number}", shards())
    assert bytes_in_use(1) == 4 * shard_bytes
    assert max(peaks) - peaks[0] < 1.5 * shard_bytes


@on_standins(STANDIN_MINOR_VERSION=27)
def test_a_tensor_that_an_old_runtime_would_corrupt_is_refused():
    with pytest.raises(Error, match=r"4 GiB.*upgrade"):
        NeuronDevice(1).zero(Port("huge", (1 << 30,), torch.float32))


@on_standins()
def test_the_stand_in_is_as_strict_as_the_device():
    device = ready_device(2)
    core = device._cores[0]
    fresh = torch.zeros(3, 4)
    core.read("rows", fresh)
    assert fresh.isnan().all()

    execute, mine = ctypes.CDLL("libnrt.so.1").nrt_execute, core._launches["look_up"]
    other = device._cores[1]._launches["look_up"]
    assert execute(mine.model, other.inputs, mine.outputs) == 1002  # on another core
    assert execute(mine.model, mine.outputs, mine.inputs) == 1002  # under other names
    os.environ["NEURON_RT_EXEC_TIMEOUT"] = "0"
    assert execute(*mine) == 1200  # alone


SLOTS = [Slot("output0", True, ROWS.nbytes), Slot("input1", False, IDS.nbytes)]
PROGRAM = Program("graph", b"", (TABLE, IDS), (ROWS,), False)


def test_an_input_that_the_compiler_dropped_is_left_out():
    assert [port for _, port in match_slots(SLOTS, PROGRAM)] == [ROWS, IDS]


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([*SLOTS, Slot("input2", False, 4)], "unknown tensor, input2"),
        ([*SLOTS, Slot("input0", False, 4)], r"expects 4 bytes for input0 \(table\), not 96"),
        (SLOTS[1:], "no output for rows"),
    ],
)
def test_a_binary_that_does_not_match_its_bindings_is_refused(slots, message):
    with pytest.raises(Error, match=message):
        match_slots(slots, PROGRAM)
