"""Runs AWS's compiler, `neuronx-cc`, which turns HLO into a NEFF. It needs no device."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from logitpack_compiler.errors import CompileError

NEFF_HEADER_BYTES = 1024
_MEMORY_PER_JOB = 14 * 2**30  # users have seen 13 GB for several layers of an 8B model
_HLO, _NEFF, _OUTPUT = "graph.hlo.pb", "graph.neff", "output.log"
# The spellings of a flag, and our value for it. NEURON_CC_FLAGS may replace these.
_DEFAULTS = {
    ("--target",): "inf2",
    ("--model-type",): "transformer",
    ("--auto-cast",): "none",
    ("--optlevel", "-O"): "1",
}
_RESERVED = ("--framework", "--output")
# torch-neuronx's wrapper takes these from the same variable, and the compiler itself refuses them.
_WRAPPER_FLAGS = re.compile(r"--(cache_dir[= ]\S+|no_cache|retry_failed_compilation)(?!\S)")
_INSTALL = 'install it from AWS\'s package index with: pip install "logitpack[neuron]"'


class NeuronxCc:
    """`version` is None where there is no working compiler, and `absence` then says why."""

    def __init__(self) -> None:
        self.flags = _flags(os.environ.get("NEURON_CC_FLAGS", ""))
        self.version: str | None = None
        self.absence = f"neuronx-cc is not on PATH; {_INSTALL}"
        # Beside the interpreter too, for an environment that is used without being activated.
        beside = str(Path(sys.executable).parent)
        found = shutil.which("neuronx-cc") or shutil.which("neuronx-cc", path=beside)
        self._program = os.path.abspath(found) if found else ""
        if found:
            self._ask_version()

    def compile(self, hlo: bytes, failure_dir: Path, while_waiting: Callable[[], None]) -> bytes:
        """An exception from `while_waiting` stops the compiler."""
        command = [self._program, "compile", _HLO, "--framework=XLA", f"--output={_NEFF}"]
        command += self.flags
        with tempfile.TemporaryDirectory(prefix="logitpack-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / _HLO).write_bytes(hlo)
            status = _run(command, folder, while_waiting)
            neff = (folder / _NEFF).read_bytes() if (folder / _NEFF).exists() else b""
            if status == 0 and len(neff) > NEFF_HEADER_BYTES:
                return neff
            (folder / "command.sh").write_text(shlex.join(command) + "\n")
            fault = _explain(status, (folder / _OUTPUT).read_text(errors="replace"))
            raise CompileError(f"{fault}; its log and the HLO are in {_keep(folder, failure_dir)}")

    def _ask_version(self) -> None:
        try:
            answer = subprocess.run(
                [self._program, "--version"], capture_output=True, errors="replace", timeout=300
            )
            said = answer.stdout + answer.stderr
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
        if match := re.search(r"Compiler version (\S+)", said):
            self.version = match[1]
        else:
            self.absence = f"{self._program} gives no version ({_last_line(said)}); {_INSTALL}"


def parallel_jobs() -> int:
    """How many compilers this host can hold at once."""
    if chosen := os.environ.get("LOGITPACK_COMPILE_JOBS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise CompileError(f"LOGITPACK_COMPILE_JOBS must be 1 or more, not {chosen!r}")
        return int(chosen)
    return max(1, min(os.cpu_count() or 1, free_memory() // _MEMORY_PER_JOB))


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within a container's limit; 0 if the system does not say."""
    sources = {
        "proc/meminfo": (r"MemAvailable:\s*(\d+)", 1024),
        "sys/fs/cgroup/memory.max": (r"(\d+)", 1),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": (r"(\d+)", 1),
    }
    limits = []
    for file, (pattern, unit) in sources.items():
        with contextlib.suppress(OSError):
            limits += [
                int(found) * unit for found in re.findall(pattern, (root / file).read_text())
            ]
    return min(limits, default=0)


def _flags(variable: str) -> list[str]:
    try:
        given = shlex.split(_WRAPPER_FLAGS.sub("", variable))
    except ValueError as error:
        raise CompileError(f"NEURON_CC_FLAGS cannot be read as shell words: {error}") from None
    names = {"-O" if word.startswith("-O") else word.partition("=")[0] for word in given}
    if clashes := names.intersection(_RESERVED):
        raise CompileError(f"remove {min(clashes)} from NEURON_CC_FLAGS: logitpack sets it")
    kept = [f"{flag[0]}={value}" for flag, value in _DEFAULTS.items() if names.isdisjoint(flag)]
    return kept + given


def _run(command: list[str], folder: Path, while_waiting: Callable[[], None]) -> int:
    with (
        (folder / _OUTPUT).open("wb") as output,
        subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process,
    ):
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(0.5)
                while_waiting()
        finally:
            if process.poll() is None:
                _kill(process.pid)


def _kill(pid: int) -> None:
    """With its descendants: the compiler does its heavy work in other programs."""
    children: list[str] = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            children += listing.read_text().split()
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for child in children:
        _kill(int(child))


def _explain(status: int, output: str) -> str:
    if status == 0:
        return "neuronx-cc reported success but wrote no usable NEFF"
    smaller = "compile fewer layers to a graph, or smaller buckets"
    if status == -signal.SIGKILL or "[F137]" in output:
        return f"neuronx-cc was killed, most likely for want of host memory: {smaller}"
    coded = re.search(r"^.*NCC_[A-Z]+\d+.*$", output, re.MULTILINE)
    fault = f"neuronx-cc failed with status {status}: {_last_line(coded[0] if coded else output)}"
    is_too_large = re.search("NCC_(EVRF007|EBVF030|EXTP004)", output)
    return f"{fault} (the graph is too large: {smaller})" if is_too_large else fault


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:400] or "no message"


def _keep(folder: Path, failure_dir: Path) -> Path:
    """Copy the evidence, without the compiler's large intermediate files."""
    try:
        failure_dir.mkdir(parents=True, exist_ok=True)
        (failure_dir / _OUTPUT).touch()
    except OSError:
        failure_dir = Path(tempfile.mkdtemp(prefix="logitpack-failure-"))
    for name in (_HLO, _OUTPUT, "command.sh", "log-neuron-cc.txt"):
        if (folder / name).exists():
            shutil.copyfile(folder / name, failure_dir / name)
    return failure_dir
