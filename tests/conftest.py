import gc
import os
import signal

import pytest

pytest.register_assert_rewrite("tests.integrations.lm_eval_support")

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# For tiny models, optimising XLA's machine code takes longer than running it.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=0 "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false",
)


def pytest_collection_finish():
    """Or the collector spends a fifth of the run walking what the tests imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell's background job starts with SIGINT ignored, and some tests wait for one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITPACK_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        yield
