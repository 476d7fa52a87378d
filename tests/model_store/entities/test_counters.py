import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_store.common.hashing import scramble
from model_store.entities.counters import bounds, runs
from model_store.entities.counters.bounds import clock_of
from model_store.entities.counters.events import EPOCH
from model_store.entities.counters.feed import Feed
from model_store.entities.counters.overlap import FedRows
from model_store.entities.counters.runs import NO_EVENTS
from model_store.entities.counters.stored import StoredCounters
from model_store.entities.counters.values import (
    COUNTED,
    FEED_STOPPED,
    TOO_OLD,
    CounterReader,
    Counts,
)
from model_store.entities.storage.ordered import sort_triples
from model_store.features.counted import LISTED_CLICKS, Counted, Live
from model_store.features.schema import Schema
from tests.helpers import field_of

START, DAY, DELAY = 1_700_000_000, 86_400, 300
SCHEMA = Schema(
    label="click",
    fields=[field_of("at", "time"), field_of("item", "category"), field_of("user", "category")],
    clock="at",
    live=Live(label="click", delay=DELAY, longest_gap=DAY),
)
NAMES = [
    "shown_15m(item)",
    "clicked_7d(user*item)",
    "since_first(item)",
    "since_last(user)",
    "recent_clicks(user*item)",
]
WANTED = [Counted.named(name, ["item", "user"]) for name in NAMES]
FEED = Feed.of(SCHEMA, [each.counter for each in WANTED])


def keys_of(rows):
    return scramble(np.array([[0, item + 1, user + 1] for _, item, user, *_ in rows], np.uint64))


def events_of(rows, feed=FEED):
    """Each row is (seconds after the start, item, user, clicked)."""
    keys, seconds = keys_of(rows), START + np.array([row[0] for row in rows], float)
    amounts = np.array([[1.0, row[3]] for row in rows])
    return feed.events(feed.ids(keys, seconds), keys, seconds, amounts, None)


def read(counts, rows):
    seconds = START + np.array([row[0] for row in rows], float)
    return CounterReader(SCHEMA, WANTED, counts.feed).read(counts, keys_of(rows), seconds)


def started(folder):
    counters = StoredCounters(folder)
    counters.adopt(Counts(FEED, [NO_EVENTS]))
    return counters


def followed(folder):
    counters = StoredCounters(folder)
    counters.refresh()
    return counters


def by_definition(events, moment, item, user):
    clicked = {row[:3] for row in events if row[3]}
    cutoff = moment - DELAY
    seen = {row[:3] for row in events if row[0] <= cutoff}
    numbers = [
        sum(0.5 ** ((cutoff - at) / 900) for at, i, _ in seen if i == item),
        sum(
            0.5 ** ((cutoff - at) / (7 * DAY))
            for at, i, u in seen & clicked
            if (i, u) == (item, user)
        ),
        max([cutoff - at for at, i, _ in seen if i == item], default=0),
        min([cutoff - at for at, _, u in seen if u == user], default=30 * DAY),
    ]
    clicks = sorted((row[0], int(keys_of([row])[0, 1])) for row in seen & clicked if row[2] == user)
    return numbers, [key for _, key in clicks[-LISTED_CLICKS:]]


ROW = st.tuples(
    st.integers(0, 40).map(lambda n: 97 * n), st.integers(0, 3), st.integers(0, 1), st.booleans()
)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.lists(ROW, min_size=1, max_size=60), st.sampled_from(["", "merge"])),
        min_size=1,
        max_size=6,
    )
)
def test_counters_equal_their_definition_however_events_arrive(tmp_path_factory, batches):
    folder = tmp_path_factory.mktemp("counters")
    writers = started(folder), followed(folder)
    events = [(-400, 9, 9, False)]
    writers[0].add(events_of(events))
    for at, (batch, step) in enumerate(batches):
        writers[at % 2].add(events_of(batch))
        events += batch
        if step:
            writers[0].rewrite(lambda piece: piece)
    writers[0].refresh()
    queries = [
        (at, item, user) for at in (299, 300, 397, 2000, 5000) for item in (0, 3) for user in (0, 1)
    ]
    for counts in (writers[0].current, followed(folder).current):
        numbers, ((lists, which),), states = read(counts, queries)
        assert (states == COUNTED).all()
        for row, query in enumerate(queries):
            expected, clicks = by_definition(events, *query)
            np.testing.assert_allclose(numbers[row], expected, rtol=1e-5, atol=2e-3)
            assert [key for key in lists[which[row]].tolist() if key] == clicks


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 2**40, 2**63, 2**64 - 1])] * 3), max_size=80))
def test_triples_sort_as_python_does(triples):
    array = np.array(triples, np.uint64).reshape(-1, 3)
    index, order = sort_triples(array)
    assert list(map(tuple, index.tolist())) == sorted(triples)
    assert (array[order] == index).all()


def test_an_impression_and_its_click_each_count_once(tmp_path):
    counters = started(tmp_path)
    sent = [[(0, 1, 1, 0), (0, 1, 1, 0)], [(0, 1, 1, 1)], [(0, 1, 1, 1), (0, 1, 1, 0)]]
    assert [counters.add(events_of(rows)).tolist() for rows in sent] == [
        [True, False],
        [True],
        [False, False],
    ]
    assert read(followed(tmp_path).current, [(DELAY, 1, 1)]).numbers[0, :2].tolist() == [1, 1]


def test_where_equal_rows_are_usual_only_a_whole_batch_is_a_retry(tmp_path):
    live = SCHEMA.live.model_copy(update={"repeats": True})
    feed = Feed.of(SCHEMA.model_copy(update={"live": live}), [each.counter for each in WANTED])
    counters = started(tmp_path)
    row = (0, 1, 1, 0)
    batches = [row] * 3, [row] * 3, [row] * 2
    assert [counters.add(events_of(rows, feed)).sum() for rows in batches] == [3, 0, 2]


def week_of_events(count=4000):
    random = np.random.default_rng(0)
    return [
        (int(at), *random.integers(5, size=2).tolist(), at % 3 < 1)
        for at in np.linspace(0, 7 * DAY, count)
    ]


def test_settling_changes_no_recent_value_and_a_stray_moves_no_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_ENTRIES_AT_A_TIME", 1000)
    counters = started(tmp_path)
    far_ahead = int(time.time()) - START + 365 * DAY
    counters.add(events_of([*week_of_events(), (372 * DAY, 1, 1, 1), (far_ahead, 1, 1, 1)]))
    counters.refresh()
    before = counters.current
    counters.rewrite(lambda piece: piece)
    after = counters.current
    assert abs(clock_of(after.runs) - EPOCH - START - 7 * DAY) < DAY / 4
    assert sum(run.size for run in after.runs) < sum(run.size for run in before.runs) / 4
    queries = [(int(at), 1, 2) for at in np.linspace(6.1 * DAY, 7.5 * DAY, 20)]
    old, new = read(before, queries), read(after, queries)
    np.testing.assert_allclose(new.numbers, old.numbers, rtol=1e-5)
    assert (new.lists[0][0] == old.lists[0][0]).all()
    assert read(after, [(DAY, 1, 2), (9 * DAY, 1, 2)]).states.tolist() == [TOO_OLD, FEED_STOPPED]


def test_each_counter_keeps_its_latest_entries_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "MOST_ENTRIES", 500)
    monkeypatch.setattr(bounds, "REMEMBERED_IDS", 700)
    counters = started(tmp_path)
    rows = [(600 * n, n, 0, False) for n in range(3000)]
    events = events_of(rows)
    counters.add(events._replace(arrivals=events.stamps))
    for _ in range(2):
        counters.rewrite(lambda piece: piece)
    (run,) = counters.current.runs
    assert np.bincount((run.counts.index[:, 0] & np.uint64(255)).astype(int)).max() == 500
    assert run.ids.size == 700
    ages = read(counters.current, [(600 * 3000, item, 0) for item in (0, 2600)]).numbers[:, 2]
    assert ages.tolist() == pytest.approx([0, 600 * 400 - DELAY], abs=0.01)


@pytest.mark.parametrize("kept_bytes", [3, 30, 100])
def test_a_write_that_was_cut_short_costs_no_other(tmp_path, kept_bytes):
    counters = started(tmp_path)
    counters.add(events_of([(0, 1, 1, 0)]))
    journal = tmp_path / counters.manifest.journals[-1]
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:kept_bytes])
    counters.add(events_of([(0, 1, 2, 0)]))
    counters.refresh()
    for counts in (counters.current, followed(tmp_path).current):
        assert read(counts, [(DELAY, 1, 1)]).numbers[0, 0] == 2


def log_counts(rows, wanted=WANTED):
    feed = Feed.of(SCHEMA, [each.counter for each in wanted])
    return Counts(feed, [runs.run_of(events_of(rows, feed))])


@pytest.mark.parametrize("fed_until", [200, 300, 390])
@pytest.mark.parametrize("log_from", [0, 180])
def test_a_later_log_adds_only_what_the_store_lacks(tmp_path, fed_until, log_from):
    week = week_of_events(400)
    counters = StoredCounters(tmp_path)
    counters.adopt(log_counts(week[:200]))
    counters.add(events_of(week[199:fed_until], counters.current.feed))
    counters.adopt(log_counts(week[log_from:]))
    assert not counters.add(events_of(week[fed_until:], counters.current.feed)).any()
    queries = [(7 * DAY + DELAY, item, user) for item in range(5) for user in range(5)]
    found, expected = read(counters.current, queries), read(log_counts(week), queries)
    np.testing.assert_allclose(found.numbers, expected.numbers, rtol=1e-4, atol=1e-5)
    assert (found.lists[0][0] == expected.lists[0][0]).all()


def hourly_log(rows):
    schema = SCHEMA.model_copy(update={"live": SCHEMA.live.model_copy(update={"repeats": True})})
    feed = Feed.of(schema, [each.counter for each in WANTED])
    return Counts(feed, [runs.run_of(events_of(rows, feed))])


HOURLY = [(3600 * (n // 10), n % 2, n % 3, n % 5 == 0) for n in range(1000)]


def assert_counts_all(counters, rows):
    counters.refresh()
    query = [(rows[-1][0] + DELAY, 1, 1)]
    found, expected = read(counters.current, query), read(hourly_log(rows), query)
    np.testing.assert_allclose(found.numbers, expected.numbers, rtol=1e-4)


@pytest.mark.parametrize("second_from", [700, 895])
def test_a_log_may_go_on_within_the_hour_in_which_the_last_one_ended(tmp_path, second_from):
    counters = StoredCounters(tmp_path)
    counters.adopt(hourly_log(HOURLY[:895]))
    counters.adopt(hourly_log(HOURLY[second_from:]))
    assert_counts_all(counters, HOURLY)


def test_rows_that_the_feed_could_not_know_again_are_left_to_it(tmp_path):
    counters = StoredCounters(tmp_path)
    counters.adopt(hourly_log(HOURLY[:900]))
    counters.add(events_of(HOURLY[900:945], counters.current.feed))
    counters.adopt(hourly_log(HOURLY[900:]))
    counters.add(events_of(HOURLY[945:], counters.current.feed))
    assert_counts_all(counters, HOURLY)


def test_a_version_with_other_categories_does_not_change_what_a_repeat_is(tmp_path):
    week, counters = week_of_events(400), StoredCounters(tmp_path)
    counters.adopt(log_counts(week[:200]))
    counters.add(events_of(week[200:300], counters.current.feed))
    fewer = SCHEMA.model_copy(update={"fields": SCHEMA.fields[:2]})
    feed = Feed.of(fewer, [WANTED[0].counter])
    counters.adopt(Counts(feed, [runs.run_of(events_of(week[:250], feed))]))
    assert not counters.add(events_of(week[200:300], counters.current.feed)).any()
    other_users = [(seconds, item, user + 100, 0) for seconds, item, user, _ in week[290:291]]
    assert counters.add(events_of(other_users, counters.current.feed)).all()


def test_a_whole_log_replaces_the_sample_that_came_before_it(tmp_path):
    week, counters = week_of_events(400), StoredCounters(tmp_path)
    counters.adopt(log_counts(week[::3]))
    counters.adopt(log_counts(week))
    query = [(7 * DAY, *week[-3][1:3])]
    expected = read(log_counts(week), query).numbers
    np.testing.assert_allclose(read(counters.current, query).numbers, expected, rtol=1e-5)


def test_rows_that_the_feed_brought_under_other_ids_are_known_by_their_time():
    rows = [(3600 * (n // 10), n, 0, False) for n in range(30)]
    fed = events_of(rows[:14])
    fed_rows = FedRows(Counts(FEED, [runs.run_of(fed._replace(ids=fed.ids + 2))]))
    batches = map(events_of, (rows[:12], rows[12:]))
    found = np.concatenate([fed_rows.among(each, np.zeros(each.size, bool)) for each in batches])
    assert found.tolist() == [True] * 14 + [False] * 16


def test_training_again_keeps_what_the_feed_has_brought(tmp_path):
    week = week_of_events(400)
    counters = StoredCounters(tmp_path)
    counters.adopt(log_counts(week[:300], WANTED[:1]))
    counters.add(events_of(week[300:], counters.current.feed))
    counters.adopt(log_counts(week[:350], WANTED[:2]))
    query = [(7 * DAY, *week[-3][1:3])]
    shown, clicked, *_ = read(counters.current, query).numbers[0]
    assert shown == pytest.approx(by_definition(week, *query[0])[0][0], rel=1e-5)
    assert clicked == pytest.approx(by_definition(week[:350], *query[0])[0][1], rel=1e-5)
    assert math.isnan(read(counters.current, query).numbers[0, 3])


def test_a_damaged_part_is_named_and_costs_only_what_it_held(tmp_path):
    counters = started(tmp_path)
    counters.add(events_of([(0, 1, 1, 0)]))
    counters.rewrite(lambda piece: piece)
    counters.add(events_of([(0, 1, 2, 0)]))
    (tmp_path / counters.manifest.parts[0] / "counts.sums").write_bytes(b"")
    again = followed(tmp_path)
    assert "is damaged" in again.damage
    assert read(again.current, [(DELAY, 1, 1)]).numbers[0, 0] == 1
