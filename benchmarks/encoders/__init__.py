"""Embedding and reranking on a CPU, beside sentence-transformers and its back ends."""
