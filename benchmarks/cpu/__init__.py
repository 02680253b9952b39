"""logitpack on a CPU, beside the processor's peak, llama.cpp and OpenVINO."""
