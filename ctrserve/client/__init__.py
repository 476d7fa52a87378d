"""A client for the service. Each operation is written once, for blocking and async calls alike."""

from ctrserve.client.clients import AsyncClient, Client
from ctrserve.client.results import Job, Prediction, ServiceError

__all__ = ["AsyncClient", "Client", "Job", "Prediction", "ServiceError"]
