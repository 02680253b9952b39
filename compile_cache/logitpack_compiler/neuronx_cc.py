"""Runs AWS's compiler, `neuronx-cc`, which turns HLO into a NEFF, and reads its log.

It needs no device. AWS does not document the log, so the patterns follow logs of version 2.22.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from logitpack_compiler.compiler import Binary, Job, PlainHlo
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph
from logitpack_compiler.memory import free_memory
from logitpack_compiler.store import version_numbers

_NEFF_HEADER_BYTES = 1024
_OLDEST_GOOD_VERSION = (2, 28)
_MEMORY_PER_JOB = 14 * 2**30  # Users have seen 13 GB for several layers of an 8B model.
_HLO, _NEFF, _OUTPUT = "graph.hlo.pb", "graph.neff", "output.log"
_DEFAULTS = ("--model-type=transformer", "--auto-cast=none", "--optlevel=1")
_SMALLER = "compile fewer layers to a graph, or smaller buckets"
_ADVICE = {
    "EVRF007|EBVF030|EXTP004": f"the graph is too large: {_SMALLER}",
    "EOOM001|EOOM002|EVRF009|EXSP001": (
        "the graph needs more memory than a core has: raise tp_degree, or lower max_length, "
        "prefix_cache or the buckets' sizes"
    ),
    "ISMP902": "neuronx-cc before 2.28 cannot work with ISLpy 2026.2: upgrade neuronx-cc",
}
_RESERVED = ("--framework", "--output")
# torch-neuronx's wrapper takes these from the same variable, and the compiler itself refuses them.
_WRAPPER_FLAGS = re.compile(r"--(cache_dir[= ]\S+|no_cache|retry_failed_compilation)(?!\S)")
_INSTALL = 'install it from AWS\'s package index with: pip install "logitpack[neuron]"'

LOG_NAME = "log-neuron-cc.txt"
# A log takes 200 KB for one matrix product, so only this much of it is kept.
_FIRST_LINES, _LAST_LINES, _FIGURE_LINES, _LINE_BYTES = 20, 500, 500, 500

_MEMORY = re.compile(rb"Total estimated HBM usage is: (\d+(?:\.\d+)?) ?([KMG]?)B")
_TRAFFIC = re.compile(
    rb"DMA optimization Out bytes loaded or saved (\d+),.*"
    rb" (\d+(?:\.\d+)?(?:e-\d+)?)% spill/reload \[(.*)\]"
)
_INSTRUCTIONS = re.compile(rb"Inputs to neff_packager:.* instructions=(\d+)")
_FIGURE = re.compile(b"|".join(each.pattern for each in (_MEMORY, _TRAFFIC, _INSTRUCTIONS)))
_UNITS = {b"": 1, b"K": 2**10, b"M": 2**20, b"G": 2**30}


class NeuronxCc(PlainHlo):
    """`version` is None where there is no working compiler, and `absence` then says why."""

    name = "neuronx-cc"

    def __init__(self, target: str = "inf2") -> None:
        super().__init__()
        self.target = target
        self._given = _given_flags()
        self.flags = self._flags_with(())
        self.absence = f"neuronx-cc is not on PATH; {_INSTALL}"
        # A virtual environment that was not activated has it beside the interpreter, off PATH.
        beside = str(Path(sys.executable).parent)
        found = shutil.which("neuronx-cc") or shutil.which("neuronx-cc", path=beside)
        self._program = os.path.abspath(found) if found else ""
        if found:
            self._ask_version()

    def warning_for(self, version: str | None) -> str | None:
        if not (faults := known_faults(version)):
            return None
        if version == self.version:
            return f"{faults}; upgrade it"
        return f"{faults}; it built the cached binaries, so compile them again with a newer one"

    def jobs_at_once(self) -> int:
        if chosen := os.environ.get("LOGITPACK_COMPILE_JOBS"):
            if not chosen.isdecimal() or int(chosen) < 1:
                raise CompileError(f"LOGITPACK_COMPILE_JOBS must be 1 or more, not {chosen!r}")
            return int(chosen)
        return max(1, min(os.cpu_count() or 1, free_memory() // _MEMORY_PER_JOB))

    def flags_for(self, graph: Graph) -> list[str]:
        return self._flags_with(graph.flags)

    def _flags_with(self, changes: Sequence[str]) -> list[str]:
        """Our defaults, then `changes`, then the user's flags. A later flag replaces an earlier."""
        ours = {_name(flag): flag for flag in (f"--target={self.target}", *_DEFAULTS, *changes)}
        given = set(map(_name, self._given))
        return [flag for name, flag in ours.items() if name not in given] + self._given

    def compile(self, job: Job, failure_dir: Path, while_waiting: Callable[[], None]) -> Binary:
        """An exception from `while_waiting` stops the compiler."""
        command = [self._program, "compile", _HLO, "--framework=XLA", f"--output={_NEFF}"]
        command += self.flags_for(job.graph)
        with tempfile.TemporaryDirectory(prefix="logitpack-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / _HLO).write_bytes(job.program.code)
            status = _run(command, folder, while_waiting)
            neff = (folder / _NEFF).read_bytes() if (folder / _NEFF).exists() else b""
            if status == 0 and is_whole_neff(neff):
                return Binary(neff, abridged(folder / LOG_NAME))
            (folder / "command.sh").write_text(shlex.join(command) + "\n")
            output = (folder / _OUTPUT).read_text(errors="replace")
            kept = _keep(folder, failure_dir)
            log = abridged(folder / LOG_NAME) + abridged(folder / _OUTPUT)
            raise CompilerFailed(
                f"{_explain(status, output)}; its log and the HLO are in {kept}",
                killed=_was_killed(status, output),
                log=log.decode(errors="replace"),
            )

    def _ask_version(self) -> None:
        try:
            answer = subprocess.run(
                [self._program, "--version"], capture_output=True, errors="replace", timeout=300
            )
            said = answer.stdout + answer.stderr
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
        if match := re.search(r"Compiler version (\S+)", said):
            self.version, self.absence = match[1], None
        else:
            self.absence = f"{self._program} gives no version ({_last_line(said)}); {_INSTALL}"


def known_faults(version: str | None) -> str | None:
    """What is wrong with this version of neuronx-cc, if it is known to give wrong results."""
    numbers = version_numbers(version)
    if not numbers or numbers >= _OLDEST_GOOD_VERSION:
        return None
    return (
        f"neuronx-cc {version} has faults that can give wrong results, which AWS fixed in "
        f"{'.'.join(map(str, _OLDEST_GOOD_VERSION))}"
    )


def is_set_by_user(flag: str) -> bool:
    """Whether NEURON_CC_FLAGS gives this flag a value."""
    return _name(flag) in map(_name, _given_flags())


def given_target() -> str | None:
    """The value of `--target` in NEURON_CC_FLAGS. As for the compiler, the last one counts."""
    targets = re.findall(r"(?<!\S)--target[= ](\S+)", " ".join(_given_flags()))
    return targets[-1] if targets else None


def is_whole_neff(neff: bytes) -> bool:
    """A NEFF starts with its package's version, the size of its header and the size of the rest."""
    if len(neff) <= _NEFF_HEADER_BYTES:
        return False
    _, header_bytes, data_bytes = struct.unpack_from("<3Q", neff)
    return bool(len(neff) >= header_bytes + data_bytes)


def _given_flags() -> list[str]:
    try:
        given = shlex.split(_WRAPPER_FLAGS.sub("", os.environ.get("NEURON_CC_FLAGS", "")))
    except ValueError as error:
        raise CompileError(f"NEURON_CC_FLAGS cannot be read as shell words: {error}") from None
    if clashes := set(map(_name, given)).intersection(_RESERVED):
        raise CompileError(f"remove {min(clashes)} from NEURON_CC_FLAGS: logitpack sets it")
    return given


def _name(flag: str) -> str:
    return "--optlevel" if flag.startswith("-O") else flag.partition("=")[0]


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
                # The compiler does its heavy work in child processes.
                compiler = psutil.Process(process.pid)
                for each in [compiler, *compiler.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()


def _explain(status: int, output: str) -> str:
    if status == 0:
        return "neuronx-cc reported success but wrote no usable NEFF"
    if _was_killed(status, output):
        return f"neuronx-cc was killed, most likely for want of host memory: {_SMALLER}"
    # The text before a code can be a long preamble, and the text after it says what went wrong.
    coded = re.search(r"\[?NCC_[A-Z]+\d+.*", output)
    fault = f"neuronx-cc failed with status {status}: {_last_line(coded[0] if coded else output)}"
    advice = (text for codes, text in _ADVICE.items() if re.search(f"NCC_({codes})", output))
    return fault + "".join(f" ({text})" for text in advice)


def _was_killed(status: int, output: str) -> bool:
    """A shell reports SIGKILL as status 137, and the compiler reports a killed helper as F137."""
    return status in (-signal.SIGKILL, 128 + signal.SIGKILL) or "[F137]" in output


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:400] or "no message"


def _keep(folder: Path, failure_dir: Path) -> Path:
    """Copies the evidence, without the compiler's large intermediate files."""
    try:
        failure_dir.mkdir(parents=True, exist_ok=True)
        (failure_dir / _OUTPUT).touch()
    except OSError:
        failure_dir = Path(tempfile.mkdtemp(prefix="logitpack-failure-"))
    for name in (_HLO, _OUTPUT, "command.sh", LOG_NAME):
        if (folder / name).exists():
            shutil.copyfile(folder / name, failure_dir / name)
    return failure_dir


class Report(NamedTuple):
    """What the compiler says of one binary, on one core. A figure is None if it does not say."""

    memory_bytes: int | None  # It includes the weights and the KV cache, which binaries share.
    spill_share: float | None  # This share of device memory's traffic lies from 0 to 1.
    instructions: int | None

    def __str__(self) -> str:
        parts = []
        if self.memory_bytes is not None:
            parts.append(f"{self.memory_bytes / 2**20:,.1f} MiB of device memory")
        if self.spill_share is not None:
            parts.append(f"spills are {self.spill_share:.1%} of traffic")
        if self.instructions is not None:
            parts.append(f"{self.instructions:,} instructions")
        return ", ".join(parts)


def abridged(path: Path) -> bytes:
    """The log's start and end, and the figures between them. It is empty if there is no log."""
    first: list[tuple[int, bytes]] = []
    figures = deque[tuple[int, bytes]](maxlen=_FIGURE_LINES)
    last = deque[tuple[int, bytes]](maxlen=_LAST_LINES)
    try:
        with path.open("rb") as file:
            for number, whole in enumerate(file):
                line = whole[:_LINE_BYTES].removesuffix(b"\n") + b"\n"
                if number < _FIRST_LINES:
                    first.append((number, line))
                else:
                    last.append((number, line))
                if _FIGURE.search(line):
                    figures.append((number, line))
    except OSError:
        return b""
    kept = []
    expected = 0
    for number, line in sorted({*first, *figures, *last}):
        if number > expected:
            kept.append(b"[%d lines left out]\n" % (number - expected))
        kept.append(line)
        expected = number + 1
    return b"".join(kept)


def report_of(log: bytes) -> Report | None:
    sizes = [round(float(number) * _UNITS[unit]) for number, unit in _MEMORY.findall(log)]
    # The compiler may cut a graph into subgraphs, and it reports each one's traffic apart.
    traffic = {part: (int(moved), float(share)) for moved, share, part in _TRAFFIC.findall(log)}
    total = sum(moved for moved, _ in traffic.values())
    spilled = sum(moved * percent / 100 for moved, percent in traffic.values())
    counts = _INSTRUCTIONS.findall(log)
    report = Report(
        memory_bytes=max(sizes, default=None),
        spill_share=spilled / total if total else None,
        instructions=int(counts[-1]) if counts else None,
    )
    return report if any(figure is not None for figure in report) else None
