"""Changes to a run's entries while it is merged."""

from collections.abc import Collection

import numpy as np

from model_store.common.compiled import Ints, Keys
from model_store.entities.counters.events import NUMBER, NUMBERS, OVERALL
from model_store.entities.counters.feed import Feed
from model_store.entities.counters.fold import fold, unfold
from model_store.entities.counters.runs import Piece


def renumbered(numbers: Ints, piece: Piece) -> Piece:
    """`numbers` has each counter's new number, or -1 to drop it."""
    counts, clicks = (numbers[index[:, 0] & NUMBER] >= 0 for index in piece[:2])
    piece = piece.take(counts, clicks, np.ones(len(piece.ids), bool))
    for index in piece[:2]:
        index[:, 0] = index[:, 0] & ~NUMBER | numbers[index[:, 0] & NUMBER].astype(np.uint64)
    return piece


def _keeping(piece: Piece, counts: np.ndarray, clicks: np.ndarray, ids: np.ndarray) -> Piece:
    """As if the other entries' events had never come."""
    kept = np.flatnonzero(counts)
    entries, sums = fold(piece.counts[kept], kept, unfold(piece.counts, piece.sums), 0)
    return Piece(entries, piece.clicks[clicks], piece.ids[ids], sums)


def later_than(stamps: Keys, piece: Piece) -> Piece:
    """`stamps` has one for each counter's number. Ids go by the overall counter's."""
    counts, clicks, ids, _ = piece
    return _keeping(
        piece,
        counts[:, 2] > stamps[counts[:, 0] & NUMBER],
        clicks[:, 1] > stamps[clicks[:, 0] & NUMBER],
        ids[:, 2] > stamps[OVERALL],
    )


def without_moment(stamp: int, numbers: Collection[int], piece: Piece) -> Piece:
    """Only in the counters with these numbers."""
    counts, clicks, ids, _ = piece
    is_meant = np.isin(np.arange(NUMBERS), list(numbers))
    return _keeping(
        piece,
        (counts[:, 2] != stamp) | ~is_meant[counts[:, 0] & NUMBER],
        (clicks[:, 1] != stamp) | ~is_meant[clicks[:, 0] & NUMBER],
        ids[:, 2] != stamp,
    )


def without_ids(piece: Piece) -> Piece:
    return piece._replace(ids=piece.ids[:0])


def counts_by(feed: Feed, field: str) -> list[tuple[int, int]]:
    """The number of each counter that goes by this field, and the field's place in its key."""
    return [
        (number, place)
        for number, counter in feed.counters.items()
        for place, name in enumerate(counter.by)
        if feed.rows.field(name).is_named(field)
    ]


def without_value(feed: Feed, field: str, key: int, piece: Piece) -> Piece:
    kept = []
    for index, other in ((piece.counts, 1), (piece.clicks, 2)):
        has_it = np.zeros(len(index), bool)
        for number, place in counts_by(feed, field):
            if place:
                has_it |= (index[:, 0] & NUMBER == number) & (index[:, other] == key)
            else:
                has_it |= index[:, 0] == np.uint64(key) & ~NUMBER | np.uint64(number)
        kept.append(~has_it)
    return piece.take(kept[0], kept[1], np.ones(len(piece.ids), bool))
