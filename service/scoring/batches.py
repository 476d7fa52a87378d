"""Grouping waiting parts into batches, for replies and for second opinions alike."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from model_store.features.requests.parts import Part
from model_store.feedback.roles import ScoreRole
from service.scoring.loaded_version import LoadedVersion, Ready, Scores, Slice


class Work[Receiver](NamedTuple):
    version: LoadedVersion
    role: ScoreRole
    part: Part | Slice
    receiver: Receiver  # Where the scores go
    queued: float = 0.0

    @property
    def asks_redis(self) -> bool:
        return self.version.reads_redis and type(self.part) is not Slice


def is_full(version: LoadedVersion, records: int, size: int) -> bool:
    return records >= version.batch_records or size >= version.batch_bytes


def take_batch[Receiver](queue: deque[Work[Receiver]]) -> list[Work[Receiver]]:
    """The first work, and as much of what follows it as can share its run of the graph."""
    first = queue.popleft()
    batch = [first]
    room = first.version.batch_records - first.part.size
    bytes_left = first.version.batch_bytes - first.part.bytes
    while queue:
        _, role, part, _, _ = queue[0]
        # A layout belongs to one version.
        alike = part.layout is first.part.layout and type(part) is type(first.part)
        if not alike or role != first.role or part.size > room or part.bytes > bytes_left:
            break
        room -= part.size
        bytes_left -= part.bytes
        batch.append(queue.popleft())
    return batch


def score_batch[Receiver](
    batch: list[Work[Receiver]], ready: Ready | None = None
) -> Sequence[Scores | Exception]:
    """A failure of any kind goes only to the work that caused it."""
    try:
        return batch[0].version.score([work.part for work in batch], batch[0].role, ready)
    except Exception as error:
        return [error] if len(batch) == 1 else [score_batch([work])[0] for work in batch]


async def prefetch[Receiver](batch: list[Work[Receiver]]) -> Ready | None:
    """Whatever the batch needs from Redis, in one round trip."""
    if batch[0].asks_redis:
        with suppress(Exception):  # Scoring meets the same failure, and finds whose it is.
            return await batch[0].version.prefetch([cast("Part", work.part) for work in batch])
    return None
