"""What each back end can do, and the Neuron chips that logitpack runs on.

Other code asks `BACKENDS`, and never compares a back end's name. The chips' figures are from AWS's
architecture guides. Trainium1 has the same core as Inferentia2, but other links between chips.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    compiles: bool = True  # It runs graphs of static shapes, and not the modules themselves.
    binary: Literal["hlo", "neff", "trace"] | None = None  # What it runs, if it compiles.
    tensor_parallel: bool = True
    on_neuron_cores: bool = False
    on_host: bool = False  # It computes on the CPU, whatever `device` is.
    # The KV cache passes through the host in each forward, so it and the buckets are kept few.
    copies_kv_cache: bool = False
    overlaps: bool = False  # The host is free to prepare the next pack while one runs.


BACKENDS = {
    "torch": Capabilities(compiles=False, tensor_parallel=False),
    "xla": Capabilities(binary="hlo", on_host=True),
    "neuron": Capabilities(binary="neff", on_neuron_cores=True, overlaps=True),
    "torch-neuronx": Capabilities(
        binary="trace", tensor_parallel=False, on_neuron_cores=True, copies_kv_cache=True
    ),
}


class Instance(NamedTuple):
    cores: int
    host_bytes: int


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    target: str  # for neuronx-cc
    families: tuple[str, ...]  # the instance families that have it, as libnrt names them
    instances: Mapping[str, Instance] = field(compare=False)  # smallest first
    degrees: tuple[int, ...]  # the numbers of cores that can run a collective together
    core_bytes: int
    # A group of N cores should start at a multiple of N, or of this if it is less.
    alignment: int

    @property
    def most_cores(self) -> int:
        return max(instance.cores for instance in self.instances.values())


INF2 = Chip(
    name="Inferentia2",
    target="inf2",
    families=("inf2", "inf2e"),
    instances={
        "inf2.xlarge": Instance(2, 16 * GIB),
        "inf2.8xlarge": Instance(2, 128 * GIB),
        "inf2.24xlarge": Instance(12, 384 * GIB),
        "inf2.48xlarge": Instance(24, 768 * GIB),
    },
    degrees=(1, 2, 4, 8, 12, 24),
    core_bytes=16 * GIB,
    alignment=2,
)
TRN1 = Chip(
    name="Trainium1",
    target="trn1",
    families=("trn1", "trn1n"),
    instances={
        "trn1.2xlarge": Instance(2, 32 * GIB),
        "trn1.32xlarge": Instance(32, 512 * GIB),
        "trn1n.32xlarge": Instance(32, 512 * GIB),
    },
    degrees=(1, 2, 8, 32),
    core_bytes=16 * GIB,
    alignment=32,
)
CHIPS = {chip.target: chip for chip in (INF2, TRN1)}
AN_INSTANCE = f"an {' or '.join(CHIPS)} instance"  # for error messages


def chip_of(family: str | None) -> Chip | None:
    return next((chip for chip in CHIPS.values() if family in chip.families), None)


class Hardware(NamedTuple):
    """What a model and its replicas may use."""

    chip: Chip
    cores: int
    device: "torch.device | None" = None  # for the `torch` back end

    @classmethod
    def largest(cls, chip: Chip) -> "Hardware":
        return cls(chip, chip.most_cores)
