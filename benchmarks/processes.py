"""Fresh processes, so that one measurement's memory and devices are not another's."""

import multiprocessing
import site
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Imported once, before any thread or device starts. One that is not installed is skipped.
_PRELOADED = [
    "logitpack.integrations.lm_eval",
    "lm_eval.models.huggingface",
    "transformers.modeling_utils",
]


def fresh_process(packages: Path | None = None) -> ProcessPoolExecutor:
    """With `packages`, the process sees those in place of ours, and nothing is preloaded."""
    if packages:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use, (packages,))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return ProcessPoolExecutor(1, context)


def _use(packages: Path) -> None:
    sys.path[:] = [each for each in sys.path if Path(each).name != packages.name]
    site.addsitedir(str(packages))
