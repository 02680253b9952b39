"""Inferentia2's instances and peak rates, from AWS's data sheets and its architecture guide."""

from typing import NamedTuple

from logitpack.backends.fitting import GIB

# These are for one NeuronCore, in a second.
FLOPS = {"bfloat16": 95e12, "float16": 95e12, "float32": 23.75e12}
MEMORY_BYTES = 410 * GIB
LINK_BYTES = 192 * GIB
# The vector and scalar engines each take 128 elements a cycle, at 1.12 and 1.4 GHz.
VECTOR_ELEMENTS = 128 * (1.12e9 + 1.4e9)

LAUNCH_SECONDS = 150e-6  # Users report 0.1 to 0.2 ms.
ALL_REDUCE_SECONDS = 20e-6  # This is an assumption: AWS publishes no latency.


class Instance(NamedTuple):
    cores: int
    host_bytes: int


INSTANCES = {  # smallest first
    "inf2.xlarge": Instance(2, 16 * GIB),
    "inf2.8xlarge": Instance(2, 128 * GIB),
    "inf2.24xlarge": Instance(12, 384 * GIB),
    "inf2.48xlarge": Instance(24, 768 * GIB),
}
