"""Runs the very HLO that goes to the chip, on XLA's CPU client, with one host device per rank."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import dtype_name
from logitpack.errors import Error, import_extra
from logitpack_compiler.graph import Port, Program


class XlaDevice:
    """Its client is private, so degrees can coexist and JAX's own devices are left alone."""

    failure = None

    def __init__(self, ranks: int) -> None:
        self._jax = jax = import_extra("jax", "xla", "the xla back end")
        self._mlir = import_extra("jax.extend.mlir", "xla", "the xla back end")
        self._xla = import_extra("jaxlib.xla_client", "xla", "the xla back end")
        self.runtime_version = f"XLA {jax.__version__}"
        devices = "1 CPU device" if ranks == 1 else f"{ranks} CPU devices"
        self.description = f"{self.runtime_version} on {devices}"
        self._client = self._xla.make_cpu_client(num_devices=ranks)
        self._devices = self._client.devices()
        # To JAX each tensor is replicated. The ranks' copies differ, but only XLA looks at them.
        mesh = jax.sharding.Mesh(np.array(self._devices), ("ranks",))
        self._sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        self._tensors: dict[str, Any] = {}
        self._programs: dict[str, Program] = {}
        self._executables: dict[bytes, Any] = {}  # by HLO, which graphs may share

    def for_other_graphs(self) -> Self:
        """A device that starts with this one's tensors, which are not copied, and no graphs."""
        other = copy.copy(self)
        other._tensors, other._programs, other._executables = dict(self._tensors), {}, {}
        return other

    def load(self, programs: Sequence[Program]) -> None:
        for program in programs:
            if (graph := program.graph) and graph.replicas != len(self._devices):
                raise Error(f"{graph.name} is for {graph.replicas} ranks, not {self.description}")
            self._programs.setdefault(program.name, program)

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        placed = [
            self._jax.device_put(self._copy_to_numpy(shard), device)
            for shard, device in zip(shards, self._devices, strict=True)
        ]
        self._tensors[name] = self._join(placed)

    def zero(self, port: Port) -> None:
        self.write(port.name, [torch.zeros(port.shape, dtype=port.dtype)] * len(self._devices))
        # XLA updates only its own memory in place. A commit would copy the whole KV cache at once.
        self._tensors[port.name] = self._jax.device_put(self._tensors[port.name], may_alias=False)

    def run(self, graph: str) -> None:
        program = self._programs[graph]
        arguments = [self._argument(graph, port) for port in program.inputs]
        try:
            launch = self._executable(program).execute_sharded(arguments)
            results = list(map(self._join, launch.disassemble_into_single_device_arrays()))
            # An aliased input has been given away, and lives on as the output of its name.
            self._tensors.update(zip([port.name for port in program.outputs], results, strict=True))
            for result in results:  # A queue of launches would deadlock XLA's all-reduce.
                result.block_until_ready()
        except self._jax.errors.JaxRuntimeError as error:
            raise Error(f"XLA failed on {graph}: {str(error).splitlines()[0]}") from error

    def read(self, name: str, rank: int) -> Tensor:
        array = self._tensors[name].addressable_shards[rank].data
        # It is copied as bytes, since NumPy has no bfloat16.
        raw = np.array(array, ndmin=1).view(np.uint8)
        return torch.from_numpy(raw).view(getattr(torch, array.dtype.name)).reshape(array.shape)

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        return [self.read(name, rank)[:rows] for rank in range(len(self._devices))]

    def close(self) -> None:
        self._tensors.clear()
        self._programs.clear()
        self._executables.clear()

    def _executable(self, program: Program) -> Any:
        """Machine code is made at first use, since a call seldom needs every bucket."""
        if program.code not in self._executables:
            options = self._xla.CompileOptions()
            options.num_replicas = len(self._devices)
            ids = np.array([[device.id] for device in self._devices])
            options.device_assignment = self._xla.DeviceAssignment.create(ids)
            module = self._mlir.hlo_to_stablehlo(program.code)
            executable = self._client.compile_and_load(module, self._devices, options)
            self._executables[program.code] = executable
        return self._executables[program.code]

    def _argument(self, graph: str, port: Port) -> Any:
        array = self._tensors.get(port.name)
        if array is None:
            raise Error(f"{graph} reads {port.name}, which nothing has written")
        if array.is_deleted():  # Ctrl-C came after a launch, before its results were kept.
            self.zero(port)
            return self._tensors[port.name]
        held = Port(port.name, array.shape, getattr(torch, array.dtype.name))
        if held != port:
            raise Error(f"{graph} reads {port}, but the device holds {held}")
        return array

    def _join(self, shards: list[Any]) -> Any:
        return self._jax.make_array_from_single_device_arrays(
            shards[0].shape, self._sharding, shards
        )

    def _copy_to_numpy(self, shard: Tensor) -> Any:
        """XLA takes over the memory that it is given, so it must not be the caller's."""
        if shard.itemsize > 4:  # JAX would silently narrow it.
            raise Error(f"the device has no {shard.dtype}")
        raw = shard.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        dtype = self._jax.numpy.dtype(dtype_name(shard.dtype))
        return raw.numpy().view(dtype).reshape(shard.shape)
