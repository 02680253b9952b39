"""Records the files that the installed release writes, in a folder named after its version.

Run it once for each release, from the project's root: `python -m tests.released.record`.
"""

import json
import shutil
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pathlib import Path

MODEL = "tiny-llama"
SIZES = {
    "vocab_size": 301,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-6,
}
SAVED_WITH = {"tp_degree": 2, "n_positions": 16}
CACHED_WITH = {"dtype": "float32", "max_length": 16, "buckets": [8]}


def record_identities():
    """How the release describes each family in its manifests, with the config that it read."""
    from logitpack.loading import plan
    from tests.support.configs import FAMILIES, VARIANTS
    from tests.support.models import tiny_checkpoint

    found = {}
    for name, (family, overrides) in ({f: (f, {}) for f in FAMILIES} | VARIANTS).items():
        folder = tiny_checkpoint(family, None, **overrides)
        config = json.loads((folder / "config.json").read_text())
        found[name] = {"config": config, "identity": plan(folder, backend="xla").identity}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in found.items())
    Path("identities.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_compiled():
    import logitpack
    from logitpack.integrations.transformers_neuronx import LlamaForSampling
    from tests.support.models import tiny_checkpoint

    shutil.copytree(tiny_checkpoint("llama", None, **SIZES), MODEL)
    model = LlamaForSampling.from_pretrained(MODEL, cache_dir="scratch", **SAVED_WITH)
    model.cpu_compile()
    model.save("saved")
    for backend in ("xla", "torch-neuronx"):
        logitpack.load(MODEL, backend=backend, cache_dir="cache", **CACHED_WITH).close()
    for folder in (*Path().glob("*/v1/locks"), MODEL, "scratch"):
        shutil.rmtree(folder)


def shorten_source_paths():
    """A trace records the files that it passed through. Keep this machine's folders out of it."""
    get_code = SourceFileLoader.get_code

    def renamed(code, name):
        constants = (renamed(c, name) if type(c) is type(code) else c for c in code.co_consts)
        return code.replace(co_filename=name, co_consts=tuple(constants))

    def shortened(loader, module):
        if module.startswith("transformers"):  # It reads its own paths, and is in no trace.
            return get_code(loader, module)
        path = Path(loader.path)
        depth = module.count(".") + 1 + (path.name == "__init__.py")
        return renamed(get_code(loader, module), "/".join(path.parts[-depth:]))

    SourceFileLoader.get_code = shortened


# This module is in the traces too, so it is loaded again once paths are shortened.
_RECORDING = """
import importlib
from tests.released import record

record.shorten_source_paths()
importlib.reload(record)
record.record_compiled()
record.record_identities()
"""


if __name__ == "__main__":
    from tests.standins.instance import environment

    folder = Path(__file__).parent / version("logitpack")
    folder.mkdir()  # A release's files are never written again.
    command = [sys.executable, "-c", _RECORDING]
    subprocess.run(command, cwd=folder, env=environment(), check=True)
