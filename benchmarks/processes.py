"""Fresh processes, so that one measurement's memory and devices are not another's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

# Imported once, before any thread or device starts. One that is not installed is skipped.
_PRELOADED = [
    "logitpack.integrations.lm_eval",
    "lm_eval.models.huggingface",
    "transformers.modeling_utils",
]


def fresh_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return ProcessPoolExecutor(1, context)
