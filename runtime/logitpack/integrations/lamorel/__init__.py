"""lamorel's `Caller`, in the agent's own process. See docs/migrating.md."""

from logitpack.integrations.lamorel.bases import (
    BaseModelInitializer,
    BaseModuleFunction,
    BaseUpdater,
    lamorel_init,
)
from logitpack.integrations.lamorel.caller import Caller

__all__ = ["BaseModelInitializer", "BaseModuleFunction", "BaseUpdater", "Caller", "lamorel_init"]
