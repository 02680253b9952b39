"""The errors that logitpack raises."""

from importlib import import_module
from types import ModuleType


class Error(Exception):
    """The base of all logitpack's errors.

    Where one request of a call is at fault, `request` is its index and `reason` is the message
    without that index, so that a caller can name the request in its own terms.
    """

    def __init__(self, reason: str, request: int | None = None) -> None:
        super().__init__(reason, request)
        self.reason = reason
        self.request = request

    def __str__(self) -> str:
        return self.reason if self.request is None else f"request {self.request}: {self.reason}"


class InputError(Error, ValueError):
    """A request, option or checkpoint that cannot be used as given."""


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import a module that only `extra` installs, or say what to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"{feature} needs {module}, which failed to import ({error}); "
            f'install it with: pip install "logitpack[{extra}]"'
        ) from error
