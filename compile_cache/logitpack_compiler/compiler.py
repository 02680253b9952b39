"""What the cache needs of a compiler, and the simplest one, whose binary is the HLO itself."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from logitpack_compiler.graph import Graph, Program
from logitpack_compiler.lowering import lower
from logitpack_compiler.store import key_of


class Job(NamedTuple):
    """The work of compiling one graph."""

    graph: Graph
    program: Program  # It has its bindings, and its `code` is the HLO or empty.
    # This is all that decides the binary but the compiler's version, or None if that is unknown.
    # Every release must give the same fields, or it would not find the others' binaries.
    content: dict[str, Any] | None


class Binary(NamedTuple):
    code: bytes
    log: bytes = b""  # This is the part of the compiler's log that is worth keeping.


class Compiler(Protocol):
    name: str  # It is empty for a compiler that is too quick to be mentioned in the log.
    target: str
    lowering: str  # It changes whenever a graph might give other HLO.
    flags: list[str]
    version: str | None  # It is that of neuronx-cc.
    absence: str | None  # It says why this host cannot compile, if it cannot.

    def warning_for(self, version: str | None) -> str | None:
        """Why binaries from that version of neuronx-cc are in doubt, and what to do about it."""

    def jobs_at_once(self) -> int:
        """How many calls of `compile` may run together."""

    def leaves_on_host(self, graph: Graph) -> bool:
        """Whether the graph's module runs on the host, so that it needs no binary."""

    def signature(self, graph: Graph, manifest: str) -> str:
        """A digest of the graph's ports, for its record in the manifest with this key."""

    def job(self, graph: Graph) -> Job:
        """This exports the graph, so a warm start never calls it."""

    def compile(self, job: Job, failure_dir: Path, while_waiting: Callable[[], None]) -> Binary:
        """Raises `CompilerFailed` if the compiler runs and fails."""


class PlainHlo:
    """The compiler for `xla`, whose device makes machine code from the HLO when it runs it."""

    name = ""
    target = "xla"
    version: str | None = None
    absence: str | None = None

    def __init__(self) -> None:
        self.lowering = _lowering_digest()
        self.flags: list[str] = []

    def warning_for(self, version: str | None) -> str | None:
        return None

    def jobs_at_once(self) -> int:
        return 1

    def leaves_on_host(self, graph: Graph) -> bool:
        return False

    def signature(self, graph: Graph, manifest: str) -> str:
        return key_of(
            inputs=[repr(port) for port in graph.inputs],
            outputs=[repr(port) for port in graph.outputs],
            weights={name: repr(port) for name, port in graph.weights.items()},
            replicas=graph.replicas,
        )

    def flags_for(self, graph: Graph) -> list[str]:
        return []

    def job(self, graph: Graph) -> Job:
        program = lower(graph)
        content = {"hlo": program.code, "target": self.target, "flags": self.flags_for(graph)}
        return Job(graph, program, content)

    def compile(self, job: Job, failure_dir: Path, while_waiting: Callable[[], None]) -> Binary:
        return Binary(job.program.code)


@cache
def _lowering_digest() -> str:
    """It covers the whole package, so that no file that can change the HLO is left out."""
    return key_of(**{path.name: path.read_bytes() for path in Path(__file__).parent.glob("*.py")})
