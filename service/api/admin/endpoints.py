"""The /admin routes that list, create and delete endpoints."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from model_store.registry.endpoints import create_endpoint, delete_endpoint, describe_endpoints
from model_store.registry.store import Store
from service.api.admin.actor import Actor


def routes(store: Store) -> APIRouter:
    router = APIRouter()

    @router.get("/endpoints")
    def list_endpoints() -> dict[str, Any]:
        """Each has its routes under /endpoints/{name}/ and /admin/endpoints/{name}/."""
        return {"endpoints": describe_endpoints(store)}

    @router.put("/endpoints/{name}")
    def create(name: str, actor: Actor) -> dict[str, str]:
        """Unless it exists. Replies once every live worker has it."""
        create_endpoint(store, name, actor)
        return {"name": name}

    @router.delete("/endpoints/{name}")
    def delete(
        name: str,
        actor: Actor,
        force: Annotated[bool, Query(description="Even with versions or open jobs")] = False,
    ) -> dict[str, bool]:
        """With its versions, jobs, counters and feedback."""
        delete_endpoint(store, name, actor, force=force)
        return {"deleted": True}

    return router
