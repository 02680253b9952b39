"""ctypes bindings for the part of libnrt that we use, and what each of its statuses means.

They follow the reference of Neuron SDK 2.33 and AWS's public C headers, which date from SDK 2.28.
None of this has run on a chip.
"""

import ctypes
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as Handle
from typing import Any, NamedTuple

from logitpack.backends.hardware import AN_INSTANCE
from logitpack.errors import Error

_SONAME = "libnrt.so.1"
_INSTALL_FOLDER = "/opt/aws/neuron/lib"  # It is not always on the loader's path.

NO_FRAMEWORK = 1
ON_DEVICE = 0
ANY_CORE_COUNT = -1
_USAGE_OUTPUT = 1
FAMILIES = {
    1: "inf1", 2: "trn1", 3: "trn1n", 4: "inf2", 5: "trn2", 6: "trn2n", 7: "inf2e", 8: "trn2p",
    9: "trn2u", 10: "trn2e", 11: "trn2eu", 12: "trn2ac", 13: "trn2uac", 14: "trn3", 15: "trn3pds98",
}  # fmt: skip

_RESOURCE = 4
COMPLETED_WITH_NAN = 1003

REPORT = "report it with the file that `logitpack selftest` writes"
_RELOAD = (
    "stop every Neuron process and reload the driver (sudo rmmod neuron; sudo modprobe neuron)"
)
_REPLACE = "stop and start the instance, which moves it to other hardware"
_FREE_CORES = (
    "`neuron-ls` shows which processes hold them; end those, or name free cores in "
    "NEURON_RT_VISIBLE_CORES"
)


class _Status(NamedTuple):
    name: str
    advice: str
    fatal: bool = False  # The core is left in an unknown state.


_STATUSES = {
    1: _Status("FAILURE", "set NEURON_RT_LOG_LEVEL=INFO for libnrt's own account, and " + REPORT),
    2: _Status("INVALID", "libnrt refused a binary or a tensor; " + REPORT),
    3: _Status("INVALID_HANDLE", "libnrt refused a handle; " + REPORT),
    4: _Status(
        "RESOURCE",
        "the core is out of memory; raise tp_degree, give each model prefix_cache=8192 so that its "
        "KV cache stays small, lower max_length, use fewer or smaller buckets or a 16-bit dtype, "
        "or close another model",
    ),
    5: _Status(
        "TIMEOUT",
        "a graph did not finish; if it is merely slow, raise NEURON_RT_EXEC_TIMEOUT (seconds), "
        "and otherwise " + _RELOAD,
        fatal=True,
    ),
    6: _Status("HW_ERROR", "the hardware failed; " + _REPLACE, fatal=True),
    7: _Status("QUEUE_FULL", "the core's queue is full; unset any NEURON_RT_ASYNC_* variable"),
    9: _Status("LOAD_NOT_ENOUGH_NC", "too few cores are free; " + _FREE_CORES),
    10: _Status(
        "UNSUPPORTED_NEFF_VERSION",
        "the runtime is older than the compiler; upgrade aws-neuronx-runtime-lib, or compile "
        "with the neuronx-cc of the runtime's release",
    ),
    11: _Status("FAIL_HOST_MEM_ALLOC", "the host is out of memory; free some, or use a larger one"),
    13: _Status("UNINITIALIZED", "libnrt is not running; restart the process", fatal=True),
    14: _Status("CLOSED", "another library closed libnrt; give it its own process", fatal=True),
    15: _Status("QUEUE_EMPTY", "libnrt read an empty queue; " + REPORT),
    101: _Status("EXEC_UNIT_UNRECOVERABLE", "the core needs a reset; " + _RELOAD, fatal=True),
    1002: _Status("EXEC_BAD_INPUT", "a tensor does not match the binary; " + REPORT),
    1003: _Status("EXEC_COMPLETED_WITH_NUM_ERR", "a NaN arose; try bfloat16 or float32"),
    1004: _Status(
        "EXEC_COMPLETED_WITH_ERR", "the results are unsound; if it recurs, " + _REPLACE, fatal=True
    ),
    1005: _Status("EXEC_NC_BUSY", "the core is in use; " + _FREE_CORES),
    1006: _Status("EXEC_OOB", "an index in a graph was out of range; " + REPORT),
    1100: _Status("COLL_PENDING", "the ranks are out of step; " + REPORT, fatal=True),
    1200: _Status(
        "EXEC_HW_ERR_COLLECTIVES",
        "a rank waited in vain for the others; if `dmesg` shows NEURON_HW_ERR, " + _REPLACE,
        fatal=True,
    ),
    1201: _Status("EXEC_HW_ERR_HBM_UE", "device memory is faulty; " + _REPLACE, fatal=True),
    1202: _Status("EXEC_HW_ERR_NC_UE", "on-chip memory is faulty; " + _REPLACE, fatal=True),
    1203: _Status("EXEC_HW_ERR_DMA_ABORT", "a DMA engine failed; " + _REPLACE, fatal=True),
    1204: _Status(
        "EXEC_SW_NQ_OVERFLOW",
        "a notification queue overflowed; set NEURON_RT_ENABLE_DGE_NOTIFICATIONS=0",
        fatal=True,
    ),
    1205: _Status(
        "EXEC_HW_ERR_REPAIRABLE_HBM_UE", "device memory needs repair; " + _RELOAD, fatal=True
    ),
    1206: _Status("NETWORK_PROXY_FAILURE", "the ranks lost touch; restart the process", fatal=True),
}
_UNKNOWN = _Status("UNKNOWN", "this status is newer than logitpack; " + REPORT, fatal=True)

# These calls give a general status for faults of the installation.
_GENERAL = (1, 2)
_NO_DRIVER = f"check that this is {AN_INSTANCE} and that `neuron-ls` works (aws-neuronx-dkms)"
_LIKELY_CAUSE = {
    "nrt_get_total_vnc_count": _NO_DRIVER,
    "nrt_init": (
        f"{_NO_DRIVER}, that aws-neuronx-runtime-lib is not from an older SDK than the driver, "
        f"and that the cores are free: {_FREE_CORES}"
    ),
    "nrt_load_collectives": (
        "check that aws-neuronx-collectives is installed, that LD_LIBRARY_PATH includes "
        "/opt/aws/neuron/lib, and that the port in NEURON_RT_ROOT_COMM_ID is free; if other "
        "programs hold cores, name whole free chips in NEURON_RT_VISIBLE_CORES"
    ),
}


class NeuronError(Error):
    """A call to libnrt failed."""

    status: int = 0
    fatal: bool = False


def failure(function: str, status: int, doing: str) -> NeuronError:
    name, advice, fatal = _STATUSES.get(status, _UNKNOWN)
    if status in _GENERAL or (function, status) == ("nrt_init", _RESOURCE):
        advice = _LIKELY_CAUSE.get(function, advice)
    error = NeuronError(f"{doing}: {function} returned NRT_{name} ({status}): {advice}")
    error.status, error.fatal = status, fatal
    return error


class _Version(ctypes.Structure):
    _fields_ = (("numbers", c_uint64 * 4), ("detail", c_char * 128), ("git_hash", c_char * 64))


class _InstanceInfo(ctypes.Structure):
    _fields_ = (
        ("family", c_uint32),
        ("size", c_uint32),
        ("arch_name", c_char * 16),
        ("device_revision", c_char * 8),
    )


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 256),
        ("usage", c_int),
        ("size", c_size_t),
        ("dtype", c_int),  # AWS's header and guide number these differently, so it is not read.
        ("shape", POINTER(c_uint32)),
        ("ndim", c_uint32),
    )


class _TensorInfoArray(ctypes.Structure):
    _fields_ = (("tensor_count", c_uint64), ("tensor_array", _TensorInfo * 0))


_Out = POINTER(Handle)
_RETURN_STATUS: dict[str, tuple[Any, ...]] = {
    "nrt_get_version": (POINTER(_Version), c_size_t),
    "nrt_get_total_vnc_count": (POINTER(c_uint32),),
    "nrt_get_instance_info": (POINTER(_InstanceInfo), c_size_t),
    "nrt_init": (c_int, c_char_p, c_char_p),
    "nrt_load": (c_char_p, c_size_t, c_int32, c_int32, _Out),
    "nrt_load_collectives": (c_char_p, c_size_t, c_int32, c_int32, c_uint32, c_uint32, _Out),
    "nrt_unload": (Handle,),
    "nrt_get_model_tensor_info": (Handle, POINTER(POINTER(_TensorInfoArray))),
    "nrt_free_model_tensor_info": (POINTER(_TensorInfoArray),),
    "nrt_tensor_allocate": (c_int, c_int, c_size_t, c_char_p, _Out),
    "nrt_tensor_write": (Handle, ctypes.c_void_p, c_size_t, c_size_t),
    "nrt_tensor_read": (Handle, ctypes.c_void_p, c_size_t, c_size_t),
    "nrt_tensor_memset": (Handle, c_uint64, c_int, c_size_t),
    "nrt_allocate_tensor_set": (_Out,),
    "nrt_add_tensor_to_tensor_set": (Handle, c_char_p, Handle),
    "nrt_execute": (Handle, Handle, Handle),
}
_RETURN_NOTHING: dict[str, tuple[Any, ...]] = {
    "nrt_close": (),
    "nrt_tensor_free": (_Out,),
    "nrt_destroy_tensor_set": (_Out,),
}


class Slot(NamedTuple):
    """A tensor that a loaded binary asks for."""

    name: str
    is_output: bool
    nbytes: int


class Library:
    """libnrt. Opening it claims no core, and its calls release the GIL."""

    def __init__(self) -> None:
        library = _open()
        self._functions = {}
        for name, parameters in (_RETURN_STATUS | _RETURN_NOTHING).items():
            try:
                function = library[name]
            except AttributeError:
                raise Error(f"{_SONAME} lacks {name}; upgrade aws-neuronx-runtime-lib") from None
            function.argtypes = parameters
            function.restype = c_int if name in _RETURN_STATUS else None
            self._functions[name] = function

    def call(self, function: str, *arguments: object, doing: str = "Neuron") -> None:
        if status := self._functions[function](*arguments):
            raise failure(function, status, doing)

    def version(self) -> tuple[int, ...]:
        version = _Version()
        self.call("nrt_get_version", byref(version), ctypes.sizeof(version))
        return tuple(version.numbers)

    def total_cores(self) -> int:
        count = c_uint32()
        self.call("nrt_get_total_vnc_count", byref(count), doing="counting NeuronCores")
        return count.value

    def instance_family(self) -> str:
        info = _InstanceInfo()
        self.call("nrt_get_instance_info", byref(info), ctypes.sizeof(info))
        return FAMILIES.get(info.family, f"unknown ({info.family})")

    def slots(self, model: Handle) -> list[Slot]:
        array = POINTER(_TensorInfoArray)()
        self.call("nrt_get_model_tensor_info", model, byref(array))
        try:
            first = ctypes.addressof(array.contents) + _TensorInfoArray.tensor_array.offset
            infos = (_TensorInfo * array.contents.tensor_count).from_address(first)
            return [Slot(i.name.decode(), i.usage == _USAGE_OUTPUT, i.size) for i in infos]
        finally:
            self.call("nrt_free_model_tensor_info", array)


def _open() -> ctypes.CDLL:
    reasons = []
    for name in (_SONAME, f"{_INSTALL_FOLDER}/{_SONAME}"):
        try:
            # The collectives library, which libnrt opens, needs to see libnrt's symbols.
            return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        except OSError as error:
            reasons.append(str(error))
    raise Error(
        f"the Neuron runtime cannot be loaded ({'; '.join(reasons)}); on {AN_INSTANCE}, "
        "install aws-neuronx-runtime-lib, or add its folder to LD_LIBRARY_PATH"
    )
