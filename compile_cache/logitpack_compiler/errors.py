"""The errors that the compiler raises."""


class CompileError(Exception):
    """A graph that could not be turned into a binary. The message names the cause and a remedy."""


class CompilerFailed(CompileError):
    """AWS's compiler ran and failed, so another build of the same graphs might succeed."""

    def __init__(
        self, message: str, graphs: tuple[str, ...] = (), killed: bool = False, log: str = ""
    ) -> None:
        super().__init__(message)
        self.graphs = graphs  # These would have shared the binary.
        self.killed = killed  # This usually means that the host ran out of memory.
        self.log = log  # This is the start and the end of what the compiler wrote.
