"""The command line, and the client. Importing the client loads nothing of the service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctrserve.client import AsyncClient, Client, Job, Prediction, ServiceError

__all__ = ["AsyncClient", "Client", "Job", "Prediction", "ServiceError"]


def __getattr__(name: str) -> Any:
    """So that no command waits for httpx to load."""
    if name not in __all__:
        raise AttributeError(f"module 'ctrserve' has no attribute {name!r}")
    return getattr(import_module("ctrserve.client"), name)
