"""NeuronCores, driven through libnrt."""

from logitpack.backends.neuron.cores import replica_environments
from logitpack.backends.neuron.device import NeuronDevice
from logitpack.backends.neuron.runtime import held_degree, visible_cores

__all__ = ["NeuronDevice", "held_degree", "replica_environments", "visible_cores"]
