"""logitpack and its peers. Each answers lm-eval's requests, in a process of its own."""
