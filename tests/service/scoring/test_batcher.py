import asyncio
import time

from harness.server import Server
from model_store.common.errors import Overloaded
from model_store.features.requests.parts import RowsPart
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import Slice
from tests.helpers import request_bytes, send_at_once


def test_a_full_queue_sheds_with_503(store, records):
    with Server(store.root, max_queue=100) as server:
        replies = send_at_once(server, [request_bytes(records[:20])] * 50)
        assert {reply[9:12] for reply in replies} == {b"200", b"503"}
        assert all(b"retry-after: 1" in reply for reply in replies if reply[9:12] == b"503")
        assert server.scores(records)


class Fragile:
    """A version that fails on any batch with a part of three records."""

    reads_redis, batch_records, batch_bytes = False, 128, 1 << 17

    def score(self, parts, role, ready=None):
        if any(part.size == 3 for part in parts):
            raise KeyError
        return [part.size for part in parts]


def outcomes(sizes, before_the_turn=lambda: None):
    async def play():
        batcher = Batcher()
        parts = [RowsPart(None, size, 0, 1, (), []) for size in sizes]
        work = [asyncio.create_task(batcher.score(Fragile(), "active", part)) for part in parts]
        await asyncio.sleep(0)
        before_the_turn()
        return await asyncio.gather(*work, return_exceptions=True)

    return [each if isinstance(each, int) else type(each) for each in asyncio.run(play())]


def test_a_failure_of_any_type_is_its_requests_own():
    assert outcomes([1, 2, 3, 4]) == [1, 2, KeyError, 4]


def test_queued_work_expires(monkeypatch):
    def wait_a_minute():
        monkeypatch.setattr(
            "service.scoring.batcher.perf_counter", lambda: time.perf_counter() + 60
        )

    assert outcomes([1, 2, 4], wait_a_minute) == [1, Overloaded, Overloaded]


def test_heavy_requests_count_whole_and_crowd_out_no_light_one(store, records):
    with Server(store.root, max_queue=10) as server:
        replies = send_at_once(server, [request_bytes(records)] * 4 + [request_bytes(records[:1])])
    assert sorted(reply[9:12] for reply in replies[:4]) == [b"200"] * 2 + [b"503"] * 2
    assert replies[4][9:12] == b"200"


def test_a_waiting_slice_takes_no_room_from_light_requests():
    async def play():
        batcher = Batcher()
        parts = [RowsPart(None, 1, 0, 1, (), []), Slice(None, 128, 500, None, 0.0)]
        parts.append(RowsPart(None, 2, 0, 1, (), []))
        work = [asyncio.create_task(batcher.score(Fragile(), "active", part)) for part in parts]
        await asyncio.sleep(0)
        waiting = batcher.waiting_records, batcher.light_records
        await asyncio.gather(*work)
        return waiting, (batcher.waiting_records, batcher.light_records)

    assert asyncio.run(play()) == ((130, 2), (0, 0))
