import asyncio
import signal
import threading

import numpy as np
import pytest
import redis

from harness.processes import wait_for
from harness.redis_servers import Redis, RedisCluster
from harness.server import Server
from model_store.common.errors import UserError
from model_store.common.failures import Failures
from service.scoring.redis_cache import RedisCache, check_url
from service.settings import Settings
from service.telemetry.tally import Tally

ALL_IN_REDIS = {"local_tier_mb": 0, "redis_deadline_ms": 200}


@pytest.fixture
def cache():
    with Redis() as running:
        yield running


@pytest.fixture
def cached(store, cache):
    with Server(store.root, redis_url=cache.url, **ALL_IN_REDIS) as running:
        yield running


@pytest.fixture
def plain(server, records):
    return server.scores(records)


def wait_until_all_hit(server, records, plain):
    def all_hit():
        before = server.metric("embedding_lookups_total", tier="file")
        assert server.scores(records) == plain
        return server.metric("embedding_lookups_total", tier="file") == before

    wait_for(all_hit)


def test_no_failure_of_redis_changes_a_score(cached, cache, records, plain):
    def damage():
        keys = cache.client.keys()
        values = cache.client.mget(keys)
        cache.client.mset(
            dict(zip(keys, values[1:] + values[:1], strict=True))
        )  # Right values, wrong rows
        cache.client.mset(
            {keys[0]: b"short", keys[1]: bytes(len(values[1])), keys[2]: b"\xff" + values[2][1:]}
        )
        cache.client.delete(keys[3])
        cache.client.lpush(keys[3], "a list")

    def fill_up():
        cache.client.flushall()
        cache.client.config_set("maxmemory", 1)

    faults = [
        (cache.client.flushall, None),
        (damage, None),
        (fill_up, lambda: cache.client.config_set("maxmemory", 0)),
        (
            lambda: cache.process.send_signal(signal.SIGSTOP),
            lambda: cache.process.send_signal(signal.SIGCONT),
        ),
    ]
    wait_until_all_hit(cached, records, plain)
    assert all(0 < cache.client.ttl(key) <= 86400 for key in cache.client.scan_iter())
    for cause, mend in faults:
        cause()
        for _ in range(3):
            assert cached.scores(records) == plain
        if mend:
            mend()
        wait_until_all_hit(cached, records, plain)
    cache.kill()
    assert cached.scores(records) == plain
    with Redis(port=cache.port):
        wait_until_all_hit(cached, records, plain)
    assert cached.metric("redis_errors_total", call="read") >= 2


def test_versions_never_read_each_others_rows(cached, records, plain, expected):
    wait_until_all_hit(cached, records, plain)
    cached.admin.post("/models/v2/activate").raise_for_status()
    np.testing.assert_allclose(cached.scores(records), expected["v2"], atol=1e-6)


def test_the_local_tier_takes_most_lookups_with_a_tenth_of_the_rows(store, cache, records, plain):
    tenth = (store.bundle().path / "embeddings.npy").stat().st_size / 10 / 2**20
    with Server(store.root, redis_url=cache.url, local_tier_mb=tenth) as server:
        assert server.scores(records) == plain
        assert (
            0.7
            < server.metric("embedding_lookups_total", tier="local")
            / server.metric("embedding_lookups_total")
            < 1
        )


def test_a_cluster(store, records, plain):
    with (
        RedisCluster() as cluster,
        Server(store.root, redis_url=cluster.url, redis_cluster=True, **ALL_IN_REDIS) as server,
    ):
        wait_until_all_hit(server, records, plain)
        assert server.metric("embedding_lookups_total", tier="redis") > 0


@pytest.mark.parametrize("password", ["se/cret", "12/cret", "se#cret", "se?cret"])
def test_a_password_with_a_stray_character_is_refused_and_never_printed(password):
    with pytest.raises(UserError, match="%2F") as refusal:
        check_url(f"redis://:{password}@127.0.0.1:1/0")
    assert "cret" not in str(refusal.value)


def test_a_wrong_password_is_said(store, cache, records, plain):
    cache.client.config_set("requirepass", "right")
    with Server(store.root, redis_url=cache.url.replace("//", "//:mistaken@")) as server:
        wait_for(lambda: server.metric("redis_errors_total", call="connect"))
        assert server.scores(records) == plain
        assert "the password was refused" in server.output
        assert "mistaken" not in server.output


def test_the_loop_runs_while_a_read_waits(cache, monkeypatch):
    tier = RedisCache(Settings(redis_url=cache.url, redis_deadline_ms=1000), Tally(Failures()))
    wait_for(lambda: asyncio.run(tier.read([b"key"])))
    loop_has_run = threading.Event()
    monkeypatch.setattr(redis.Redis, "mget", lambda *_: [loop_has_run.wait(5)])

    async def read():
        asyncio.get_running_loop().call_soon(loop_has_run.set)
        return await tier.read([b"key"])

    assert asyncio.run(read()) == [True]
