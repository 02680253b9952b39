"""llama.cpp, through its C interface."""

import ctypes
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.contenders.contender import peer_module
from benchmarks.cpu.runner import UNTIMED_TOKENS, Generation, Outcome, Runner
from benchmarks.timing import timed
from logitpack.arrays import Floats, Ids
from logitpack.errors import Error

KV_BYTES = 2  # Its KV cache is in float16 by default.
MOST_STEPS = 128

_ERROR_LEVEL = 4


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        logging.getLogger("benchmarks").error(text.decode(errors="replace").rstrip())


# llama.cpp keeps a pointer to this, so it must never be freed.
_LOG_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_log_errors)


def library() -> Any:
    c = peer_module("llama_cpp")
    c.llama_log_set(_LOG_CALLBACK, None)
    c.llama_backend_init()
    return c


class Setting(NamedTuple):
    flash_attention: bool
    kv_unified: bool  # The sequences share one KV cache.


class LlamaCpp(Runner):
    """It repacks the weights where that is faster, as it does by default.

    The state after the prompts of a decoding job is computed once, and saved in `folder`.
    """

    def __init__(self, path: Path, folder: Path) -> None:
        self._c = c = library()
        self._path, self._folder = path, folder
        params = c.llama_model_default_params()
        # It reads a copy a little faster than a mapped file, and Linux may give that huge pages.
        params.load_mode = c.LLAMA_LOAD_MODE_NONE
        self._model = c.llama_model_load_from_file(bytes(path), params)
        if not self._model:
            raise Error(f"llama.cpp could not load {path}; upgrade llama-cpp-python")
        self._contexts: dict[tuple[Any, ...], _Context] = {}

    def info(self) -> dict[str, Any]:
        features = re.findall(r"(\w+) = 1", self._c.llama_print_system_info().decode())
        return {"version": self._c.__version__, "features": features}

    def settings(self, job: Generation) -> Sequence[Setting]:
        sharing = (False, True) if len(job.prompts) > 1 else (False,)
        return [Setting(flash, unified) for flash in (False, True) for unified in sharing]

    def run(self, job: Generation, setting: Setting) -> Outcome:
        context, ids = self._start(job, setting)

        def generate(count: int) -> None:
            nonlocal ids
            for _ in range(count):
                ids = context.forward(ids).argmax(1)[:, None]

        generate(UNTIMED_TOKENS if job.steps else 0)
        return Outcome(timed(lambda: generate(job.steps or 1))[0])

    def logprobs(self, job: Generation, setting: Setting, token_ids: Ids) -> Floats:
        """Those of the tokens that another runtime generated, by the same forwards as in `run`."""
        context, ids = self._start(job, setting)
        found = []
        for chosen in token_ids.T:
            logprobs = torch.from_numpy(context.forward(ids)).log_softmax(1).numpy()
            found.append(logprobs[np.arange(len(chosen)), chosen])
            ids = chosen[:, None]
        return np.stack(found, 1)

    def _start(self, job: Generation, setting: Setting) -> tuple["_Context", Ids]:
        """A context that is ready for the job, and the tokens that are left of its prompts."""
        key = *job.prompts.shape, setting
        if key not in self._contexts:
            self._contexts[key] = _Context(self._c, self._model, job.prompts.shape, setting)
        context = self._contexts[key]
        context.clear()
        if not job.steps:
            return context, job.prompts
        # A state is good for only one file, version, setting and set of prompts.
        origin = self._path.stat().st_mtime_ns, self._c.__version__, setting, job.prompts.tolist()
        digest = hashlib.sha256(repr(origin).encode()).hexdigest()[:16]
        state = self._folder / f"{self._path.stem}-{digest}.state"
        if not state.exists():
            context.forward(job.prompts[:, :-1])
            context.save(state)
        context.load(state, job.prompts.shape[1] - 1)
        return context, job.prompts[:, -1:]


class _Context:
    """Sequences of equal length, which go through the model in one batch."""

    def __init__(self, c: Any, model: Any, shape: tuple[int, ...], setting: Setting) -> None:
        sequences, length = shape
        params = c.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_ctx = params.n_batch = sequences * (length + UNTIMED_TOKENS + MOST_STEPS)
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.flash_attn_type, params.kv_unified = setting
        self._c, self._context = c, c.llama_init_from_model(model, params)
        if not self._context:
            raise Error(f"llama.cpp found no room for {params.n_ctx:,} tokens; try fewer")
        self._logits_shape = sequences, c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        self._batch = c.llama_batch_init(sequences * length, 0, 1)
        self._length = 0

    def clear(self) -> None:
        self._c.llama_memory_clear(self._c.llama_get_memory(self._context), False)
        self._length = 0

    def forward(self, ids: Ids) -> Floats:
        """[sequences, tokens] to the logits after each sequence. The next call overwrites them."""
        batch, count = self._batch, ids.shape[1]
        batch.n_tokens = ids.size
        for slot, token in enumerate(ids.ravel().tolist()):
            sequence, place = divmod(slot, count)
            batch.token[slot], batch.pos[slot] = token, self._length + place
            batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, sequence
            batch.logits[slot] = place == count - 1
        if status := self._c.llama_decode(self._context, batch):
            raise Error(f"llama_decode returned {status}")
        self._length += count
        return np.ctypeslib.as_array(self._c.llama_get_logits(self._context), self._logits_shape)

    def save(self, path: Path) -> None:
        unfinished = path.with_suffix(".part")
        if not self._c.llama_state_save_file(self._context, bytes(unfinished), None, 0):
            raise Error(f"llama.cpp could not write {unfinished}; check the room on its disk")
        unfinished.replace(path)

    def load(self, path: Path, length: int) -> None:
        count = ctypes.byref(ctypes.c_size_t())
        if not self._c.llama_state_load_file(self._context, bytes(path), None, 0, count):
            raise Error(f"llama.cpp could not read {path}; delete it")
        self._length = length
