import multiprocessing
import os
import re
import select
import signal
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from logitpack_compiler import memory, neuronx_cc, upkeep
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError
from logitpack_compiler.lowering import lower
from logitpack_compiler.store import Store
from tests.compiler.graphs import layer
from tests.standins.instance import call
from tests.standins.neuronx_cc import HEADER_BYTES

pytestmark = pytest.mark.usefixtures("compiler_calls")
GIB = 2**30


@pytest.fixture
def build(tmp_path):
    def run(count=1):
        cache = CompileCache(neuronx_cc.NeuronxCc(), tmp_path / "cache", "model")
        cache.programs([layer(f"layer{n}", rows=2 + n) for n in range(count)])
        return cache.compilations

    return run


@pytest.mark.parametrize(
    ("variable", "flags"),
    [
        ("", "--model-type=transformer --auto-cast=none --optlevel=1"),
        ("-O2 --model-type generic", "--auto-cast=none -O2 --model-type generic"),
        (
            "--cache_dir=/x --auto-cast-type=bf16 --optlevel=3 --retry_failed_compilation",
            "--model-type=transformer --auto-cast=none --auto-cast-type=bf16 --optlevel=3",
        ),
    ],
)
def test_neuron_cc_flags_replace_or_join_ours(build, compiler_calls, monkeypatch, variable, flags):
    monkeypatch.setenv("NEURON_CC_FLAGS", variable)
    build()
    [made] = compiler_calls()
    assert made["arguments"][4:] == ["--target=inf2", *flags.split()]


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("NEURON_CC_FLAGS", "--output x.neff", "remove --output"),
        ("NEURON_CC_FLAGS", "'open", "shell words"),
        ("NEURON_CC_FLAGS", "--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("LOGITPACK_COMPILE_JOBS", "0", "1 or more"),
        ("STANDIN_CC_FAULT", "broken", r"gives no version \(ModuleNotFoundError.*pip install"),
    ],
)
def test_a_bad_setting_is_named(build, monkeypatch, variable, value, complaint):
    monkeypatch.setenv(variable, value)
    with pytest.raises(CompileError, match=complaint):
        build()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("device_memory", "more memory than a core has: raise tp_degree"),
        ("too_large", "fewer layers"),
        ("killed", "host memory"),
        ("no_output", "no usable NEFF"),
        ("cut_output", "no usable NEFF"),
        ("cut_tail", "no usable NEFF"),
    ],
)
def test_a_failure_is_explained_and_never_stored(build, tmp_path, monkeypatch, fault, complaint):
    monkeypatch.setenv("STANDIN_CC_FAULT", fault)
    with pytest.raises(CompileError, match=f"cannot compile layer0: .*{complaint}"):
        build()
    assert not upkeep.binaries(Store(tmp_path / "cache"))


def test_a_failure_keeps_its_evidence_and_is_not_remembered(build, monkeypatch):
    monkeypatch.setenv("STANDIN_CC_FAULT", "fail")
    with pytest.raises(CompileError, match=r"status 70: \[NCC_INLA001\] An assertion") as failure:
        build()
    folder = Path(re.search(r"are in (.+)$", str(failure.value))[1])
    assert (folder / "graph.hlo.pb").read_bytes() == lower(layer()).code
    assert "compiling" in (folder / "log-neuron-cc.txt").read_text()
    assert failure.value.log.startswith("compiling")
    assert failure.value.log.endswith((folder / "output.log").read_text())
    monkeypatch.delenv("STANDIN_CC_FAULT")
    assert subprocess.run(["sh", "command.sh"], cwd=folder).returncode == 0
    assert build() == 1


def test_versions_before_2_28_have_known_faults():
    versions = [None, "2.9.1", "2.27.5334.0+f7", "2.28", "2.28.7631.0", "2.100.0", "3.0.1"]
    assert list(filter(neuronx_cc.known_faults, versions)) == ["2.9.1", "2.27.5334.0+f7"]


def test_an_old_compiler_gets_one_warning_whenever_its_binaries_are_used(
    tmp_path, monkeypatch, caplog
):
    def remedies(identity="model"):
        caplog.clear()
        cache = CompileCache(neuronx_cc.NeuronxCc(), tmp_path / "cache", identity)
        for graph in (layer("first"), layer("second")):
            cache.programs([graph])
        return re.findall(r"neuronx-cc 2\.26\.6360\.0 .* fixed in 2\.28; (.*)", caplog.text)

    monkeypatch.setenv("STANDIN_CC_VERSION", "2.26.6360.0")
    for _ in ("compiled", "cached"):
        assert remedies() == ["upgrade it"]
    monkeypatch.setenv("PATH", "")
    for identity in ("model", "found by its HLO"):
        [remedy] = remedies(identity)
        assert "compile them again" in remedy


def test_compiles_that_run_out_of_memory_together_are_retried_alone(
    build, compiler_calls, monkeypatch
):
    monkeypatch.setenv("LOGITPACK_COMPILE_JOBS", "2")
    monkeypatch.setenv("STANDIN_CC_MEET", "2")
    monkeypatch.setenv("STANDIN_CC_FAULT", "killed")

    def once_alone(note, *_):
        if "one at a time" in note:
            monkeypatch.delenv("STANDIN_CC_FAULT")

    monkeypatch.setattr("logitpack_compiler.cache._log.warning", once_alone)
    assert (build(2), len(compiler_calls())) == (2, 4)


def test_no_compile_begins_after_one_has_failed(build, compiler_calls, monkeypatch):
    monkeypatch.setenv("LOGITPACK_COMPILE_JOBS", "1")
    monkeypatch.setenv("STANDIN_CC_FAULT", "fail")
    with pytest.raises(CompileError):
        build(3)
    assert len(compiler_calls()) == 1


def test_compiles_run_together_where_memory_allows(build, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    compiler = neuronx_cc.NeuronxCc()
    for free, jobs in [(0, 1), (15 * GIB, 1), (700 * GIB, 4), (45 * GIB, 3)]:
        monkeypatch.setattr(neuronx_cc, "free_memory", lambda free=free: free)
        assert compiler.jobs_at_once() == jobs
    monkeypatch.setenv("STANDIN_CC_MEET", "3")
    assert build(3) == 3


def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_MEMORY_LIMITS", [limit, tmp_path / "absent"])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    for text, free in [("max\n", 9000), ("5000\n", 5000), ("20000\n", 9000)]:
        limit.write_text(text)
        assert memory.free_memory() == free


def test_stopping_the_compiler_stops_its_helpers(tmp_path):
    def interrupt_once_it_runs():
        if (tmp_path / "started").exists():
            raise KeyboardInterrupt

    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    script = "exec 3> pipe; (sleep 60 & touch started; wait) & wait"
    with pytest.raises(KeyboardInterrupt):
        neuronx_cc._run(["sh", "-c", script], tmp_path, interrupt_once_it_runs)
    assert select.select([pipe], [], [], 10)[0]  # it ends with its last writer
    os.close(pipe)


def test_ctrl_c_stops_the_compiler_and_stores_nothing(build, compiler_calls, monkeypatch):
    def interrupt_once_it_runs():
        deadline = time.monotonic() + 30
        while not compiler_calls() and time.monotonic() < deadline:
            time.sleep(0.01)
        if compiler_calls():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setenv("STANDIN_CC_FAULT", "hang")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_it_runs).start()
    with pytest.raises(KeyboardInterrupt):
        build()
    signal.signal(signal.SIGINT, before)
    with pytest.raises(ProcessLookupError):
        os.kill(compiler_calls()[0]["pid"], 0)
    monkeypatch.delenv("STANDIN_CC_FAULT")
    assert build() == 1


def die_in_mid_write_and_then_race(cache_dir, expected_hlo):
    """Gives the exit statuses of five forked processes, each of which opens the cache."""

    def work(graphs, dies):
        if dies:
            os.fsync = lambda file: (os.ftruncate(file, 500), os.kill(os.getpid(), signal.SIGKILL))
        programs = CompileCache(neuronx_cc.NeuronxCc(), cache_dir, "model").programs(graphs)
        assert programs[0].code[HEADER_BYTES:] == expected_hlo

    def statuses(lists_of_graphs, dies=False):
        forking = multiprocessing.get_context("fork")
        processes = [forking.Process(target=work, args=(each, dies)) for each in lists_of_graphs]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [process.exitcode for process in processes]

    assert lower(layer()).code == expected_hlo  # The bytes do not depend on the process.
    racing = [[layer(), layer(f"own{n}", rows=3 + n)] for n in range(4)]
    return statuses([[layer()]], dies=True) + statuses(racing)


def test_a_kill_in_mid_write_and_four_racing_processes(tmp_path, compiler_calls, monkeypatch):
    statuses = call(die_in_mid_write_and_then_race, tmp_path / "cache", lower(layer()).code)
    assert statuses == [-signal.SIGKILL, 0, 0, 0, 0]
    assert (
        len(compiler_calls()) == 1 + 1 + 4
    )  # One died, one graph is shared, and each has its own.
    monkeypatch.setattr("logitpack_compiler.compiler.lower", lambda graph: pytest.fail("exported"))
    cache = CompileCache(neuronx_cc.NeuronxCc(), tmp_path / "cache", "model")
    cache.programs([layer(), *(layer(f"own{n}", rows=3 + n) for n in range(4))])
    assert cache.compilations == 0
