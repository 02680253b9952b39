"""The error that the compiler raises."""


class CompileError(Exception):
    """A graph that could not be turned into a binary. The message names the cause and a remedy."""
