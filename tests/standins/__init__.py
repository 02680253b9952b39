"""Stand-ins for the Neuron SDK."""
