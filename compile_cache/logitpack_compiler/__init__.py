"""Compiles PyTorch modules ahead of time. It knows nothing of language models.

`CompileCache` is the entry point. It takes a `Graph`, which `lowering` turns into HLO. A `Compiler`
makes a binary of that, and the `Store` keeps the binary on disk.

`errors`, `store`, `records` and `upkeep` do not import PyTorch, so `logitpack cache` starts fast.
"""
