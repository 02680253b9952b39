"""Serves `instance.call`. Imports take seconds, so it makes them once and forks for each call.

It reads a folder's name from each line of input, and answers with the child's exit status.
"""

import faulthandler
import gc
import os
import pickle
import sys
from importlib import import_module
from pathlib import Path

import pytest

LIMIT_SECONDS = 900
SLOW_IMPORTS = (
    "torch.export._trace",
    "logitpack.loading",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "tests.standins.libnrt.executor",
)


def run(folder):
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True)
    os.environ.clear()
    os.environ.update(pickle.loads((folder / "environment").read_bytes()))
    module, name, arguments, keywords = pickle.loads((folder / "call").read_bytes())
    function = getattr(import_module(module), name)
    try:
        result = getattr(function, "in_this_process", function)(*arguments, **keywords)
    except pytest.skip.Exception as skip:
        (folder / "skipped").write_text(skip.msg)
    else:
        (folder / "result").write_bytes(pickle.dumps(result))


def main():
    for module in SLOW_IMPORTS:
        import_module(module)
    gc.freeze()  # Otherwise each child would spend a second collecting them as it ends.
    while line := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            run(Path(line.rstrip("\n")))
            return  # The child ends as any process does, so that teardown is tested too.


if __name__ == "__main__":
    main()
