"""Which NeuronCores a process and its replicas take."""

import ctypes
import multiprocessing
import os
import socket

import pytest

from logitpack import Error
from logitpack.backends.devices.neuron import NeuronDevice, visible_cores
from logitpack.backends.devices.neuron_host import replica_environments
from tests.backends.neuron.graphs import ready_device, works
from tests.standins.instance import on_standins


@on_standins(cores=6, NEURON_RT_VISIBLE_CORES="1-5")
def test_replicas_start_on_even_cores_where_there_is_room():
    def cores(*degrees):
        return [each["NEURON_RT_VISIBLE_CORES"] for each in replica_environments(*degrees)]

    assert (cores(2, 2), cores(2, 1)) == (["2-3", "4-5"], ["1", "2"])
    os.environ["NEURON_RT_VISIBLE_CORES"] = "1-2"
    assert cores(1, 2) == ["1-2"]
    with pytest.raises(Error, match="--dp-degree 1"):
        cores(4, 2)
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0-1,4,5"
    assert (cores(2, 2), cores(3, 1)) == (["0-1", "4-5"], ["0", "1", "4"])
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0,2,4-5"
    assert cores(1, 2) == ["4-5"]


@on_standins(cores=32, family="trn1", NEURON_RT_VISIBLE_CORES="2-31")
def test_on_trn1_a_replica_starts_at_a_multiple_of_its_degree():
    listed = [each["NEURON_RT_VISIBLE_CORES"] for each in replica_environments(3, 8)]
    assert listed == ["8-15", "16-23", "24-31"]


def claimed_cores():
    count = ctypes.c_uint32()
    ctypes.CDLL("libnrt.so.1").nrt_get_visible_vnc_count(ctypes.byref(count))
    return count.value


@pytest.mark.skipif(visible_cores() > 0, reason="this host has NeuronCores")
def test_without_the_runtime_the_error_says_what_to_install():
    with pytest.raises(Error, match=r"aws-neuronx-runtime-lib|neuron-ls"):
        NeuronDevice(1)


@on_standins(cores=0)
def test_a_runtime_without_a_chip_has_no_cores():
    assert visible_cores() == 0
    with pytest.raises(Error, match="neuron-ls"):
        NeuronDevice(1)


@on_standins(cores=12)
def test_only_the_cores_needed_are_claimed_and_within_the_variables():
    for name, value, visible, message in [
        ("NEURON_RT_NUM_CORES", "3", 3, "can see 3.*widen NEURON_RT_NUM_CORES"),
        ("NEURON_RT_NUM_CORES", "few", 12, "must be a number"),
        ("NEURON_RT_VISIBLE_CORES", "2-3,4", 3, "can see 3.*widen NEURON_RT_VISIBLE_CORES"),
        ("NEURON_RT_VISIBLE_CORES", "0,2,4,6", 4, "consecutive"),
        ("NEURON_RT_VISIBLE_CORES", "4-7,0", 12, "rising order"),
        ("NEURON_RT_VISIBLE_CORES", "10-13", 12, "has cores 0-11"),
    ]:
        os.environ[name] = value
        assert visible_cores() == visible
        with pytest.raises(Error, match=message):
            NeuronDevice(4)
        del os.environ[name]
    with pytest.raises(Error, match=r"24 NeuronCores are needed.*larger instance"):
        NeuronDevice(24)
    assert claimed_cores() == 0

    os.environ["NEURON_RT_VISIBLE_CORES"] = "5-11"
    NeuronDevice(4)
    assert claimed_cores() == 4
    assert sorted(os.listdir(os.environ["STANDIN_LOCKS"])) == ["core6", "core7", "core8", "core9"]
    assert os.environ["NEURON_RT_VISIBLE_CORES"] == "5-11"
    assert os.environ["NEURON_RT_EXEC_TIMEOUT"] == "60"


def replica(variables, all_running):
    os.environ.update(variables)
    device = ready_device(2)
    all_running.wait(120)
    assert works(device, 2)
    all_running.wait(120)


@on_standins(cores=4)
def test_replicas_get_cores_and_comm_ids_of_their_own():
    processes = multiprocessing.get_context("fork")  # safe before this process has claimed cores
    all_running = processes.Barrier(3)
    replicas = [
        processes.Process(target=replica, args=(variables, all_running), daemon=True)
        for variables in replica_environments(dp_degree=2, tp_degree=2)
    ]
    for process in replicas:
        process.start()
    all_running.wait(120)
    with pytest.raises(Error, match="which processes hold them"):
        NeuronDevice(1)
    all_running.wait(120)
    for process in replicas:
        process.join()
    assert [process.exitcode for process in replicas] == [0, 0]
    assert NeuronDevice(4).description == "4 NeuronCores"


@on_standins()
def test_a_comm_id_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        os.environ["NEURON_RT_ROOT_COMM_ID"] = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(Error, match="port in NEURON_RT_ROOT_COMM_ID"):
            ready_device(2)


def use_after_fork(device):
    for use in (lambda: device.run("look_up"), lambda: NeuronDevice(1)):
        with pytest.raises(Error, match="spawn"):
            use()
    device.close()


@on_standins()
def test_a_forked_child_is_refused_and_harms_nothing():
    device = ready_device(1)
    child = multiprocessing.get_context("fork").Process(target=use_after_fork, args=(device,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert works(device, 1)
