"""The counters in the store: following them, adding events, and keeping their files few."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from model_store.common.errors import Conflict
from model_store.common.files import locked, locked_if_free
from model_store.entities.counters.bounds import Bounds, bounds_for
from model_store.entities.counters.edits import later_than, renumbered, without_ids, without_moment
from model_store.entities.counters.events import NUMBERS, Events, join_events
from model_store.entities.counters.feed import EVERYTHING, Feed
from model_store.entities.counters.overlap import find_seam, span_of
from model_store.entities.counters.runs import (
    NO_EVENTS,
    Piece,
    Run,
    due_for_merging,
    in_pieces,
    merge_in_memory,
    merge_pieces,
    run_of,
    unseen,
    write_run,
)
from model_store.entities.counters.values import Counts
from model_store.entities.storage.folder import Contents, Followed, sync_part
from model_store.features.counted import Counter

_FLUSH_LOCK, _MERGE_LOCK = "flush.lock", "merge.lock"
# Each worker holds the journals' entries in its own memory, at 60 bytes each.
_MOST_RECENT_ENTRIES = 200_000

Edit = Callable[[Piece], Piece]


def _unchanged(piece: Piece) -> Piece:
    return piece


class CountersManifest(Contents):
    feed: Feed
    horizon: int = 0
    # When the last event before the journals' came
    fed: float | None = None


class StoredCounters(Followed[CountersManifest]):
    manifest_type = CountersManifest

    def _clear(self) -> None:
        self.current: Counts | None = None
        self._parts: dict[str, Run] = {}
        self._recent: dict[str, list[Run]] = {}  # By journal

    def _open_parts(self, manifest: CountersManifest) -> None:
        parts = {}
        for name in manifest.parts:
            with self._noting_damage(name):
                parts[name] = self._parts.get(name) or Run.open(self.folder / name)
        self._parts = parts
        self._recent = {name: self._recent.get(name, []) for name in manifest.journals}

    def _take(self, journal: str, entries: list[bytes]) -> None:
        runs = [*self._recent[journal], run_of(join_events(list(map(Events.decode, entries))))]
        if due := due_for_merging([run.size for run in runs]):
            merged = merge_in_memory([runs[at] for at in sorted(due)])
            runs = [*(run for at, run in enumerate(runs) if at not in due), merged]
        self._recent[journal] = runs

    def _show(self, manifest: CountersManifest) -> None:
        recent = [run for runs in self._recent.values() for run in runs]
        feed = self.current.feed if self.current and self.current.feed == manifest.feed else None
        self.current = Counts(
            feed or manifest.feed,
            [*self._parts.values(), *recent],
            manifest.horizon,
            bool(recent or manifest.fed),
        )

    def add(self, events: Events) -> np.ndarray:
        """Put the events that are new on the disk, and say which those are."""
        with self.writing():
            if not self.current:
                raise Conflict("The store's counters have been deleted; train with --live again.")
            events, is_new = unseen(events, self.current.runs)
            if events.size:
                self.append(events.encode())
            else:  # Their first writer may have died just before it synced them.
                self.sync_journal()
        return is_new

    @property
    def last_fed(self) -> float | None:
        """When the latest event came, in epoch seconds."""
        paths = (self.folder / name for name in self.manifest.journals) if self.manifest else ()
        times = [self.manifest.fed] if self.manifest and self.manifest.fed else []
        for path in paths:
            with suppress(FileNotFoundError):
                times.append(path.stat().st_mtime)
        return max(times, default=None)

    def _replace(
        self,
        sources: Sequence[tuple[Run, Edit]],
        replaced: Collection[str],
        bounds: Bounds | None = None,
        **changes: object,
    ) -> None:
        """Merge runs into a new part, in place of some parts and journals."""
        runs = [run for run, _ in sources]
        if bounds:
            changes["horizon"] = bounds.horizon

        def merged() -> Iterator[Piece]:
            for pieces in in_pieces(runs):
                edited = [edit(piece) for piece, (_, edit) in zip(pieces, sources, strict=True)]
                piece = merge_pieces(edited, bounds.horizon if bounds else 0)
                yield bounds.applied(piece) if bounds else piece

        with self.building() as part:
            write_run(part, merged())
            sync_part(part)
            with self.writing():
                manifest = self.manifest or CountersManifest.model_validate(changes)
                changes["parts"] = [*(n for n in manifest.parts if n not in replaced), part.name]
                changes["journals"] = [n for n in manifest.journals if n not in replaced]
                self.commit(manifest.model_copy(update=changes))

    def _flush(self) -> None:
        fed = self.last_fed
        sealed = self.seal().journals[:-1]
        runs = [run for name in sealed for run in self._recent[name]] or [NO_EVENTS]
        self._replace([(run, _unchanged) for run in runs], sealed, fed=fed)

    def _reopened(self, names: Collection[str]) -> list[Run]:
        """To be read from end to end."""
        return [Run.open(self.folder / name, for_lookups=False) for name in names]

    def _merge(self, names: Collection[str], edit: Edit = _unchanged) -> None:
        assert self.current
        counts = self.current
        is_all = len(names) == len(self._parts)
        bounds = bounds_for(counts.runs, counts.horizon, counts.feed.live.delay, drops=is_all)
        sources = [(run, edit) for run in self._reopened(names)]
        self._replace(sources, names, bounds)

    @property
    def _has_many_recent(self) -> bool:
        recent = (run for runs in list(self._recent.values()) for run in runs)
        return sum(run.size + run.ids.size for run in recent) >= _MOST_RECENT_ENTRIES

    @property
    def _due_parts(self) -> list[str]:
        parts = self._parts
        names = list(parts)
        return [names[at] for at in sorted(due_for_merging([run.size for run in parts.values()]))]

    def flush_if_due(self) -> None:
        if self._has_many_recent:
            with locked_if_free(self.lock(_FLUSH_LOCK)) as is_ours:
                self.refresh()
                if is_ours and self._has_many_recent:
                    self._flush()

    def merge_if_due(self) -> None:
        if self._due_parts:
            with locked_if_free(self.lock(_MERGE_LOCK)) as is_ours:
                self.refresh()
                if is_ours and (due := self._due_parts):
                    self._merge(due)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """With all events so far in parts, which nobody else merges. More may come meanwhile."""
        with locked(self.lock(_MERGE_LOCK)), locked(self.lock(_FLUSH_LOCK)):
            self.refresh()
            if self.manifest:
                self._flush()
            yield

    def rewrite(self, edit: Edit) -> None:
        with self._alone():
            self._merge(list(self._parts), edit)

    def adopt(self, log: Counts, needed: Collection[Counter] = (), *, anew: bool = False) -> None:
        """Take a log's new counters whole, and for the others its events that are later.

        Of the counters that it lacks, only the `needed` stay. With `anew`, none does.
        """
        with self._alone():
            before = self.current
            own = [] if anew or not before else list(before.feed.counters.values())
            seam = find_seam(before, log) if before and own and not self.damage else None
            logged = list(log.feed.counters.values())
            counters = dict.fromkeys([*logged, *(each for each in own if each in needed)])
            del counters[EVERYTHING]
            identity = before.feed.identity if before and seam else log.feed.identity
            feed = Feed.of(log.feed.rows, counters, before.feed if before else None, identity)
            feed.synthetic = log.feed.synthetic
            if before and seam and seam.log_after >= span_of(log)[1] and feed == before.feed:
                return

            staying = [each for each in own if seam or each not in logged]
            from_log = feed.renumbering(log.feed, logged)
            cuts = np.zeros(NUMBERS, np.uint64)
            cuts[[n for n, each in feed.counters.items() if each in staying]] = (
                seam.log_after if seam else 0
            )
            sources: list[tuple[Run, Edit]] = [
                (run, lambda piece: later_than(cuts, renumbered(from_log, piece)))
                for run in log.runs
            ]
            horizon = log.horizon
            if before and staying:
                from_store = feed.renumbering(before.feed, staying)

                def stored(piece: Piece) -> Piece:
                    piece = renumbered(from_store, piece if seam else without_ids(piece))
                    if seam and seam.replaced:
                        return without_moment(seam.replaced, from_log[from_log >= 0], piece)
                    return piece

                sources += [(run, stored) for run in self._reopened(self._parts)]
                horizon = max(horizon, before.horizon)
            bounds = bounds_for([run for run, _ in sources], horizon, feed.live.delay, drops=True)
            replaced = self.manifest.parts if self.manifest else []
            self._replace(sources, replaced, bounds, feed=feed)
