"""What `ctrserve versions` and /admin/models say about each version."""

from typing import Any

from model_store.bundle.manifest import Metrics
from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.registry.store import Store

_SHOWN = {"created", "model", "synthetic", "job", "metrics", "outcomes", "gate", "promoted_from"}


def local_names(store: Store) -> dict[str, str]:
    """The name that each model, by its id, has in this store."""
    return {bundle.id: bundle.version for bundle in store.bundles()}


def parent_of(bundle: Bundle, names: dict[str, str]) -> str | None:
    """The parent's name in this store, if it is here. Its recorded name may mean another model."""
    lineage = bundle.manifest.lineage
    if lineage.ancestors:
        return names.get(lineage.ancestors[0].id)
    return None if bundle.manifest.promoted_from else lineage.parent


def headline_rows(metrics: dict[str, Metrics]) -> str:
    """The held-out rows that say the most about the model that is served."""
    return next((rows for rows in ("test", "reserved") if rows in metrics), "valid")


def summarise_versions(store: Store) -> list[dict[str, Any]]:
    """Oldest first."""
    names = local_names(store)
    summaries: list[dict[str, Any]] = []
    for version in store.versions():
        try:
            bundle = store.bundle(version)
        except UserError as error:
            summaries.append({"version": version, "damaged": str(error)})
            continue
        manifest = bundle.manifest
        summary = {"version": version, "id": bundle.id, "parent": parent_of(bundle, names)}
        summaries.append(
            summary
            | manifest.model_dump(mode="json", include=_SHOWN)
            | {"headline": headline_rows(manifest.metrics)}
        )
    return summaries
