"""Which versions serve: the content of the store's state file."""

from model_store.common.data_models import Stored


class Canary(Stored):
    version: str
    share: float
    sticky_field: str | None = None


class Serving(Stored):
    """Which versions serve, and how."""

    active: str | None = None
    canary: Canary | None = None
    shadow: str | None = None

    @property
    def roles(self) -> dict[str, str]:
        """The version in each role that has one."""
        canary = self.canary.version if self.canary else None
        roles = {"active": self.active, "canary": canary, "shadow": self.shadow}
        return {role: version for role, version in roles.items() if version}

    @property
    def versions(self) -> set[str]:
        return set(self.roles.values())


class Proposal(Stored):
    """Versions that every worker is asked to load, without serving them yet."""

    id: str
    versions: list[str]
    expires: float


class State(Stored):
    serving: Serving = Serving()
    # Earlier active versions; a rollback returns to the last.
    history: list[str] = []
    # The versions that have stopped being active. A retrain never goes on from one.
    replaced: list[str] = []
    # Grows with each change of `serving`.
    revision: int = 0
    proposal: Proposal | None = None
