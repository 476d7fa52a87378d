"""Changing what serves: every worker prepares, and only then is the change committed."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from model_store.common.errors import BadBundle, Conflict, NotFound, UserError, quoted
from model_store.common.names import are_other_outcomes, fold_name
from model_store.features.types.sequence import SequenceField
from model_store.registry.heartbeats import Heartbeat, live_workers, wait_for_workers
from model_store.registry.state import Canary, Proposal, Serving, State
from model_store.registry.store import Store

_HISTORY_LENGTH = 100


def canary_ending(canary: Canary | None, activated: str) -> str:
    return (
        f"The canary {canary.version} has ended." if canary and canary.version != activated else ""
    )


@dataclass
class Rollout:
    store: Store
    actor: str
    timeout: float = 120.0
    # If given, nothing changes unless this is the active version.
    expect_active: str | None = None

    def activate(self, version: str, *, force: bool = False) -> Serving:
        """Make a version active, and end any canary: it was a trial against the old one."""

        def change(state: State) -> None:
            serving = state.serving
            self._check_replacement(version, serving, force)
            if serving.active and serving.active != version and not self._is_starter(serving):
                state.history = [*state.history, serving.active][-_HISTORY_LENGTH:]
            if serving.active != version:
                serving.canary = None
            serving.active = version
            if serving.shadow == version:
                serving.shadow = None

        return self._apply("activate", change, version=version, force=force)

    def activate_if_first(self, version: str) -> bool:
        """Activate it if no real version is active. Says whether it is active."""
        serving = self.store.state().serving
        is_real = not self.store.bundle(version).manifest.synthetic
        if not serving.active or (is_real and self._is_starter(serving)):
            serving = replace(self, expect_active=serving.active).activate(version)
        return serving.active == version

    def go_live(self, version: str, replacing: str | None, *, force: bool = False) -> str:
        """Activate a version that has passed its gate against `replacing`, or had none to pass.

        Returns what the user should know beyond that, such as why it could not be done.
        """
        canary = self.store.state().serving.canary
        try:
            if replacing is None:
                return (
                    ""
                    if self.activate_if_first(version)
                    else "Another version became active meanwhile."
                )
            replace(self, expect_active=replacing).activate(version, force=force)
        except UserError as error:
            return str(error)
        return canary_ending(canary, version)

    def rollback(self, to: str | None = None) -> Serving:
        """Return to the previous active version, and end any canary or shadow."""

        def change(state: State) -> None:
            if not (target := self.store.rollback_target(state)):
                raise Conflict("There is no earlier active version to roll back to.")
            if to not in (None, target):
                raise Conflict(f"A rollback would now return to {target}, not to {to}.")
            while state.history.pop() != target:
                pass
            state.serving.active = target
            state.serving.canary = state.serving.shadow = None

        return self._apply("rollback", change)

    def set_canary(self, canary: Canary | None, *, force: bool = False) -> Serving:
        def change(state: State) -> None:
            if canary:
                self._check_trial(canary.version, state.serving, force)
                if canary.sticky_field is not None:
                    self._check_sticky_field(canary.sticky_field, state.serving)
            state.serving.canary = canary

        return self._apply("canary", change, force=force)

    def set_shadow(self, version: str | None, *, force: bool = False) -> Serving:
        def change(state: State) -> None:
            if version is not None:
                self._check_trial(version, state.serving, force)
            state.serving.shadow = version

        return self._apply("shadow", change, force=force)

    def _is_starter(self, serving: Serving) -> bool:
        try:
            return bool(serving.active) and self.store.bundle(serving.active).manifest.synthetic
        except (BadBundle, NotFound):
            return False

    def _check_replacement(self, version: str, serving: Serving, force: bool) -> None:
        new = self.store.bundle(version)
        if force or not serving.active or self._is_starter(serving):
            return
        try:
            active = self.store.bundle(serving.active)
        except (BadBundle, NotFound):  # Replacing a damaged version must stay possible.
            return
        if are_other_outcomes(new.outcome, active.outcome):
            raise Conflict(
                f"{version} predicts {new.outcome!r}, while {active.version} predicts "
                f"{active.outcome!r}. If its clients should get that instead, force the change."
            )
        if reasons := new.schema.breaks_clients_of(active.schema):
            raise Conflict(
                f"{version} would break requests that {serving.active} accepts: it "
                f"{', '.join(reasons[:10])}. Update the clients, then force the change."
            )

    def _check_trial(self, version: str, serving: Serving, force: bool) -> None:
        if not serving.active:
            raise Conflict(f"No version is active to try {version} beside; activate it instead.")
        if version == serving.active:
            raise Conflict(f"{version} is the active version already.")
        self._check_replacement(version, serving, force)

    def _check_sticky_field(self, name: str, serving: Serving) -> None:
        served = self.store.bundle(serving.active).schema.request_fields
        fields = [field.name for field in served if not isinstance(field, SequenceField)]
        if fold_name(name) not in map(fold_name, fields):
            raise UserError(
                f"{quoted(name)} is no field of {serving.active} with one value: {fields}."
            )

    def _apply(self, action: str, change: Callable[[State], None], **details: object) -> Serving:
        with self.store.lock("rollout"):
            before = self.store.state()
            active = before.serving.active
            after = before.model_copy(deep=True, update={"proposal": None})
            try:
                if self.expect_active not in (None, active):
                    raise Conflict(
                        f"{self.expect_active} is no longer the active version; {active} is."
                    )
                change(after)
                if active and after.serving.active != active:
                    after.replaced = [*after.replaced, active][-_HISTORY_LENGTH:]
                if after.serving != before.serving:
                    self._prepare(before, after.serving.versions - before.serving.versions)
                    after.revision += 1
                    self.store.write_state(after)
            except UserError as refusal:
                self.store.audit(action, actor=self.actor, refused=str(refusal), **details)
                raise
            serving = after.serving.model_dump()
            self.store.audit(action, actor=self.actor, serving=serving, **details)
            late = wait_for_workers(
                self.store, lambda worker: worker.revision >= after.revision, self.timeout
            )
        if late:
            raise Conflict(f"The change is committed, but worker {late} has not switched yet.")
        return after.serving

    def _prepare(self, state: State, versions: set[str]) -> None:
        if not versions:
            return
        for bundle in map(self.store.bundle, versions):
            if bundle.schema.recalls:
                from model_store.registry.tables import require_memory_for

                require_memory_for(self.store, bundle)
        if not live_workers(self.store):
            from model_store.scoring.scorer import Scorer

            for version in versions:
                Scorer(self.store.bundle(version))
        expires = time.time() + self.timeout
        proposal = Proposal(id=uuid.uuid4().hex, versions=sorted(versions), expires=expires)

        def is_prepared(worker: Heartbeat) -> bool:
            if worker.proposal != proposal.id:
                return False
            if causes := [worker.refused[version] for version in versions & set(worker.refused)]:
                raise BadBundle(f"{causes[0]} Worker {worker.worker} refused it.")
            return True

        self.store.write_state(state.model_copy(update={"proposal": proposal}))
        try:
            if late := wait_for_workers(self.store, is_prepared, self.timeout):
                raise Conflict(
                    f"Worker {late} did not load {', '.join(proposal.versions)} within "
                    f"{self.timeout:g} s; nothing has changed."
                )
        except UserError:
            self.store.write_state(state.model_copy(update={"proposal": None}))
            raise
