"""A pretend instance, on which the unmodified product finds the stand-ins by its usual paths.

libnrt starts once in a process, so each use needs a process of its own:

    @on_standins(cores=4)
    def test_something(tmp_path): ...     # runs in a fresh process, with picklable arguments

    call(function, *arguments, cores=2)   # the same for any module-level function
    subprocess.run(command, env=environment(cores=2))

`family` is a name such as trn1, or libnrt's number for one. It is inf2 by default.
Other keywords are environment variables. The stand-in libnrt reads these afresh at each call:

    STANDIN_ALIAS_SUFFIX   added to the names of aliased inputs
    STANDIN_MINOR_VERSION  the version that it reports
    STANDIN_FAMILY_NEEDS_INIT  if 1, it tells the family only after nrt_init
    STANDIN_MEMORY         the bytes that a core holds
    STANDIN_FAULT          FUNCTION:CORE:STATUS, such as nrt_execute:1:1201

neuronx_cc.py lists the compiler's. STANDIN_TRACE_FAILS makes torch_neuronx.trace fail.
"""

import atexit
import ctypes
import functools
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from logitpack.backends.devices.libnrt import FAMILIES
from logitpack.backends.hardware import CHIPS, INF2
from tests.standins import neuronx_cc

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]


@functools.cache
def _sdk():
    folder = Path(tempfile.mkdtemp(prefix="neuron-standins-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    neuronx_cc.install(folder)
    flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-soname,libnrt.so.1"]
    flags += ["-Wall", "-Wextra", "-I", sysconfig.get_path("include")]
    sources = sorted((_HERE / "libnrt").glob("*.c"))
    subprocess.run(["cc", *flags, *sources, "-o", folder / "libnrt.so.1"], check=True)
    return folder


def environment(cores=2, family="inf2", **variables):
    """The whole environment of a new instance. Processes that share it compete for its cores."""
    inherited = {name: value for name, value in os.environ.items() if "NEURON_" not in name}
    first = {
        "PATH": [_sdk()],
        "LD_LIBRARY_PATH": [_sdk()],
        "PYTHONPATH": [_ROOT, _HERE / "packages"],
    }
    for name, folders in first.items():
        inherited[name] = os.pathsep.join(map(str, filter(None, [*folders, inherited.get(name)])))
    chip = next((chip for chip in CHIPS.values() if family in chip.families), INF2)
    instance = {
        "STANDIN_CORES": cores,
        "STANDIN_LOCKS": tempfile.mkdtemp(dir=_sdk()),
        "STANDIN_FAMILY": {name: number for number, name in FAMILIES.items()}.get(family, family),
        "STANDIN_DEGREES": sum(1 << degree for degree in chip.degrees),
        "STANDIN_MEMORY": chip.core_bytes,
    }
    return inherited | {name: str(value) for name, value in (instance | variables).items()}


@functools.cache
def _fork_server():
    command = [sys.executable, "-m", "tests.standins.fork_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=environment(), cwd=_ROOT, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def call(function, /, *arguments, keywords=None, **instance):
    """Return `function(*arguments, **keywords)`, as called in a fresh process on a new instance."""
    folder = Path(tempfile.mkdtemp(dir=_sdk()))
    call = (function.__module__, function.__name__, arguments, keywords or {})
    (folder / "environment").write_bytes(pickle.dumps(environment(**instance)))
    (folder / "call").write_bytes(pickle.dumps(call))
    server = _fork_server()
    print(folder, file=server.stdin, flush=True)
    try:
        status = int(server.stdout.readline())
    except BaseException:  # Its next answer would be taken for that of another call.
        _fork_server.cache_clear()
        raise
    output = (folder / "output").read_text(errors="replace")
    if status:
        pytest.fail(f"the process ended with status {status}:\n{output}", pytrace=False)
    print(output, end="")
    if (folder / "skipped").exists():
        pytest.skip((folder / "skipped").read_text())
    return pickle.loads((folder / "result").read_bytes())


def on_standins(**instance):
    """Run a test in a fresh process on a new instance."""

    def decorate(test):
        @functools.wraps(test)
        def in_another_process(**arguments):
            call(test, keywords=arguments, **instance)

        in_another_process.in_this_process = test
        return in_another_process

    return decorate


def bytes_in_use(core):
    """For use on the instance, once libnrt has started."""
    stats = (ctypes.c_size_t * 2)()
    size = ctypes.c_size_t(ctypes.sizeof(stats))
    assert ctypes.CDLL("libnrt.so.1").nrt_get_vnc_memory_stats(core, stats, size, None) == 0
    return stats[0]


def bytes_written():
    """For use on the instance: how much the host has copied to the cores."""
    return ctypes.c_size_t.in_dll(ctypes.CDLL("libnrt.so.1"), "standin_bytes_written").value
