"""A fault on the device is a prompt error with a remedy, and leaves no wrong result."""

import os
import pickle
import signal
import threading

import pytest
import torch

from logitpack import Error
from logitpack.backends.devices import neuron
from logitpack.backends.devices.libnrt import failure
from logitpack.backends.devices.neuron import NeuronDevice
from tests.backends.neuron import graphs
from tests.backends.neuron.graphs import ids, ready_device, table, works
from tests.standins.instance import bytes_in_use, on_standins


@on_standins(NEURON_FAIL_ON_NAN=1)
def test_faults_that_leave_the_cores_sound_are_survived():
    device = ready_device(2)
    device.load(graphs.programs(graphs.store(2)))
    for graph, index in [("look_up", 6), ("look_up", -1), ("store", 6)]:
        device.write("ids", [ids(0, 1, 2), ids(0, 1, index)])
        device.zero(graphs.ROWS)
        with pytest.raises(Error, match=rf"running {graph} .*EXEC_OOB \(1006\).*out of range"):
            device.run(graph)
    device.write("ids", [ids(5, 0, 2)] * 2)

    device.write("table", [table() * torch.nan] * 2)
    device.run("look_up")  # the host must see the NaN, to name the request
    assert device.read("rows", 0).isnan().all()

    os.environ["STANDIN_FAULT"] = "nrt_tensor_write:1:11"
    with pytest.raises(Error, match=r"writing table on NeuronCore 1.*host is out of memory"):
        device.write("table", map(table, range(2)))
    del os.environ["STANDIN_FAULT"]
    with pytest.raises(Error, match="table"):
        device.run("look_up")
    device.write("table", map(table, range(2)))
    assert works(device, 2)


@on_standins(STANDIN_MEMORY=10_000)
def test_running_out_of_memory_names_the_remedy_and_leaks_nothing():
    device = ready_device(2)
    with pytest.raises(Error, match=r"40,000 bytes for large.*out of memory; raise tp_degree"):
        device.write("large", [torch.zeros(10_000)] * 2)
    assert works(device, 2)
    device.close()
    assert bytes_in_use(0) == bytes_in_use(1) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nrt_execute:2:1201", r"running look_up on NeuronCore 2.*memory is faulty"),
        ("nrt_execute:0:1006", r"running look_up on NeuronCore 0.*out of range"),
        ("nrt_load_collectives:3:4", r"loading look_up on NeuronCore 3.*out of memory"),
    ],
)
@on_standins(cores=4, NEURON_RT_EXEC_TIMEOUT=100_000)
def test_when_one_rank_fails_the_call_fails_though_the_others_wait_for_ever(fault, message):
    neuron.GRACE_SECONDS = 0.2
    os.environ["STANDIN_FAULT"] = fault
    with pytest.raises(Error, match=message):
        ready_device(4).run("look_up")
    with pytest.raises(Error, match=f"restart it; the cause was: {message}"):
        NeuronDevice(4)


@on_standins()
def test_a_newer_compiler_than_the_runtime_is_named():
    os.environ["STANDIN_FAULT"] = "nrt_load:0:10"
    with pytest.raises(Error, match="runtime is older than the compiler"):
        ready_device(1)
    del os.environ["STANDIN_FAULT"]
    assert works(ready_device(1), 1)


@pytest.mark.parametrize("wakes_the_wait", [True, False])
def test_an_interrupted_task_ends_on_all_ranks_before_the_next_begins(wakes_the_wait):
    ranks, events, may_finish = neuron.RankThreads(2), [], threading.Event()

    def interrupted(rank):
        if rank == 0:
            receiver = threading.main_thread() if wakes_the_wait else threading.current_thread()
            signal.pthread_kill(receiver.ident, signal.SIGINT)
        may_finish.wait()
        events.append("first")

    with pytest.raises(KeyboardInterrupt):
        ranks.run(interrupted, collective=True)
    threading.Timer(0.05, may_finish.set).start()
    ranks.run(lambda rank: events.append("second"), collective=True)
    ranks.stop()
    assert events == ["first", "first", "second", "second"]


def test_an_unknown_status_is_fatal_and_crosses_processes():
    error = pickle.loads(pickle.dumps(failure("nrt_execute", 4321, "running")))
    assert error.fatal
    assert "4321" in str(error)
