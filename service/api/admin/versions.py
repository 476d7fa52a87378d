"""The /admin routes for versions."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import Field

from model_store.bundle import file_names
from model_store.common.data_models import Strict
from model_store.common.errors import BadBundle
from model_store.registry.heartbeats import live_workers
from model_store.registry.rollout import Rollout
from model_store.registry.state import Canary, Serving
from model_store.registry.store import Store
from model_store.registry.summaries import summarise_versions
from service.api.admin.actor import Actor
from service.telemetry.comparisons import comparisons


class Change(Strict):
    expect_active: str | None = Field(
        default=None, description="Refuse unless this version is active"
    )


class Rollback(Change):
    to: str | None = Field(
        default=None, description="Refuse unless the rollback returns to this version"
    )


class Activation(Change):
    force: bool = Field(
        default=False, description="Accept a version with other fields or another label"
    )


class CanaryChange(Activation):
    version: str
    share: float = Field(gt=0, le=1)
    sticky_field: str | None = None


class ShadowChange(Activation):
    version: str


def routes(store: Store, swap_timeout_seconds: float) -> APIRouter:
    router = APIRouter()

    def rollout(actor: str, in_query: str | None, change: Change | None) -> Rollout:
        """A guard must hold wherever it was sent."""
        expected = change.expect_active or in_query if change else in_query
        return Rollout(store, actor, swap_timeout_seconds, expected)

    @router.get("/models")
    def models() -> dict[str, Any]:
        """The versions, which of them serve, and what each worker reports."""
        state = store.state()
        workers = live_workers(store)
        return {
            **state.serving.model_dump(),
            "rollback_target": store.rollback_target(state),
            "versions": summarise_versions(store),
            "workers": [
                worker.model_dump(exclude={"statistics", "proposal"}) for worker in workers
            ],
            "comparisons": comparisons(workers),
        }

    @router.get("/models/{version}/report", response_class=FileResponse)
    def report(version: str) -> FileResponse:
        path = store.bundle(version).path / file_names.REPORT
        if not path.exists():
            raise BadBundle(f"The report of {version} is missing from its bundle.")
        return FileResponse(path, headers={"Content-Security-Policy": "sandbox"})

    @router.post("/models/{version}/activate")
    def activate(
        version: str,
        actor: Actor,
        options: Activation | None = None,
        expect_active: str | None = None,
    ) -> Serving:
        """Replies once every live worker serves the version."""
        options = options or Activation()
        return rollout(actor, expect_active, options).activate(version, force=options.force)

    @router.post("/rollback")
    def rollback(
        actor: Actor, options: Rollback | None = None, expect_active: str | None = None
    ) -> Serving:
        options = options or Rollback()
        return rollout(actor, expect_active, options).rollback(options.to)

    @router.put("/canary")
    def start_canary(
        change: CanaryChange, actor: Actor, expect_active: str | None = None
    ) -> Serving:
        canary = Canary(**change.model_dump(include=set(Canary.model_fields)))
        return rollout(actor, expect_active, change).set_canary(canary, force=change.force)

    @router.delete("/canary")
    def stop_canary(
        actor: Actor, change: Change | None = None, expect_active: str | None = None
    ) -> Serving:
        return rollout(actor, expect_active, change).set_canary(None)

    @router.put("/shadow")
    def start_shadow(
        change: ShadowChange, actor: Actor, expect_active: str | None = None
    ) -> Serving:
        return rollout(actor, expect_active, change).set_shadow(change.version, force=change.force)

    @router.delete("/shadow")
    def stop_shadow(
        actor: Actor, change: Change | None = None, expect_active: str | None = None
    ) -> Serving:
        return rollout(actor, expect_active, change).set_shadow(None)

    @router.get("/audit")
    def audit(limit: Annotated[int, Query(ge=1, le=10_000)] = 100) -> dict[str, Any]:
        """Admin actions, newest first."""
        return {"entries": store.audit_entries(limit)}

    return router
