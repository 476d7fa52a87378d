"""Changing what serves: every worker prepares, and only then is the change committed."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from model_store.common.errors import BadBundle, Conflict, NotFound, UserError, quoted
from model_store.common.names import fold_name
from model_store.registry.heartbeats import Heartbeat, live_workers
from model_store.registry.state import Canary, Proposal, Serving, State
from model_store.registry.store import Store

_HISTORY_LENGTH = 100
_POLL_SECONDS = 0.01


@dataclass
class Rollout:
    store: Store
    actor: str
    timeout: float = 120.0

    def activate(
        self, version: str, *, force: bool = False, replacing: str | None = None
    ) -> Serving:
        """Make a version active; with `replacing`, only while that one is the active version."""

        def change(state: State) -> None:
            serving = state.serving
            if replacing and serving.active != replacing:
                raise Conflict(f"{replacing} is no longer the active version; {serving.active} is.")
            self._check_requests(version, serving, force)
            if serving.active and serving.active != version and not self._is_starter(serving):
                state.history = [*state.history, serving.active][-_HISTORY_LENGTH:]
            serving.active = version
            if serving.canary and serving.canary.version == version:
                serving.canary = None
            if serving.shadow == version:
                serving.shadow = None

        return self._apply("activate", change, version=version, force=force)

    def replace_starter(self, version: str) -> bool:
        """Let the first real version take a synthetic one's place. Says whether it is active."""
        serving = self.store.state().serving
        if self._is_starter(serving) and not self.store.bundle(version).manifest.synthetic:
            serving = self.activate(version, replacing=serving.active)
        return serving.active == version

    def rollback(self) -> Serving:
        """Return to the previous active version, and end any canary or shadow."""

        def change(state: State) -> None:
            if not (target := self.store.rollback_target(state)):
                raise Conflict("There is no earlier active version to roll back to.")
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

    def _check_requests(self, version: str, serving: Serving, force: bool) -> None:
        schema = self.store.bundle(version).schema
        if force or self._is_starter(serving):
            return
        try:
            reasons = schema.breaks_clients_of(self.store.bundle(serving.active).schema)
        except (BadBundle, NotFound):  # Replacing a damaged version must stay possible.
            return
        if reasons:
            raise Conflict(
                f"{version} would break requests that {serving.active} accepts: it "
                f"{', '.join(reasons[:10])}. Update the clients, then force the change."
            )

    def _check_trial(self, version: str, serving: Serving, force: bool) -> None:
        if version == serving.active:
            raise Conflict(f"{version} is the active version already.")
        self._check_requests(version, serving, force)

    def _check_sticky_field(self, name: str, serving: Serving) -> None:
        fields = [field.name for field in self.store.bundle(serving.active).schema.request_fields]
        if fold_name(name) not in map(fold_name, fields):
            raise UserError(f"{quoted(name)} is not a field of {serving.active}: {fields}.")

    def _apply(self, action: str, change: Callable[[State], None], **details: object) -> Serving:
        with self.store.lock("rollout"):
            before = self.store.state()
            after = before.model_copy(deep=True, update={"proposal": None})
            try:
                change(after)
                if after.serving != before.serving:
                    self._prepare(before, after.serving.versions - before.serving.versions)
                    after.revision += 1
                    self.store.write_state(after)
            except UserError as refusal:
                self.store.audit(action, actor=self.actor, refused=str(refusal), **details)
                raise
            serving = after.serving.model_dump()
            self.store.audit(action, actor=self.actor, serving=serving, **details)
            late = self._wait(lambda worker: worker.revision >= after.revision)
        if late:
            raise Conflict(f"The change is committed, but worker {late} has not switched yet.")
        return after.serving

    def _prepare(self, state: State, versions: set[str]) -> None:
        if not versions:
            return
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
            if late := self._wait(is_prepared):
                raise Conflict(
                    f"Worker {late} did not load {', '.join(proposal.versions)} within "
                    f"{self.timeout:g} s; nothing has changed."
                )
        except UserError:
            self.store.write_state(state.model_copy(update={"proposal": None}))
            raise

    def _wait(self, is_done: Callable[[Heartbeat], bool]) -> str | None:
        """Wait for every live worker; returns the names of any that ran out of time."""
        deadline = time.monotonic() + self.timeout
        while late := [worker for worker in live_workers(self.store) if not is_done(worker)]:
            if time.monotonic() > deadline:
                return ", ".join(worker.worker for worker in late)
            time.sleep(_POLL_SECONDS)
        return None
