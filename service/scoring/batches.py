"""Grouping waiting parts into batches, for replies and for second opinions alike."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.features.parts import BATCH_RECORDS, Part
from model_store.feedback.roles import ScoreRole
from service.scoring.loaded_version import LoadedVersion

Receiver = TypeVar("Receiver")


class Work(NamedTuple, Generic[Receiver]):
    version: LoadedVersion
    role: ScoreRole
    part: Part
    receiver: Receiver  # Where the scores go


def take_batch(queue: deque[Work[Receiver]]) -> list[Work[Receiver]]:
    """The first work, and as much of what follows it as can share its run of the graph."""
    first = queue.popleft()
    batch = [first]
    room = BATCH_RECORDS - first.part.size
    while queue:
        _, role, part, _ = queue[0]
        # A layout belongs to one version.
        alike = part.layout is first.part.layout and type(part) is type(first.part)
        if not alike or role != first.role or part.size > room:
            break
        room -= part.size
        batch.append(queue.popleft())
    return batch


def score_batch(batch: list[Work[Receiver]]) -> list[Doubles | UserError]:
    return batch[0].version.score([work.part for work in batch], batch[0].role)
