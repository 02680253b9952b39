"""GGUF, llama.cpp's format: one file, or several parts, with a config, weights and a tokenizer."""
