"""The CUDA path, with the CPU standing in for the device."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from model_store.common.failures import Failures
from model_store.features.requests.json import JsonPayload, encode_records
from model_store.registry.store import Store
from model_store.registry.tables import read_memory
from model_store.scoring import bound_graph, scorer
from model_store.scoring.device_thread import on_device
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import LoadedVersion
from service.telemetry.tally import Tally


class Watched:
    """Notes each use of a session: its thread, and its graph or step."""

    def __init__(self, session, uses):
        self._session, self._uses = session, uses

    def __getattr__(self, name):
        self._uses.append((threading.current_thread().name, name))
        return getattr(self._session, name)

    def __del__(self):
        self._uses.append((threading.current_thread().name, "freed"))


@pytest.fixture
def uses(monkeypatch):
    found, open_session = [], bound_graph.open_session
    monkeypatch.setattr(
        bound_graph, "open_session", lambda *a, **k: Watched(open_session(*a, **k), found)
    )
    monkeypatch.setattr(bound_graph, "_BATCH_SIZES", (512, 8))
    monkeypatch.setattr(bound_graph, "_UPLOAD_BYTES", 1000)
    monkeypatch.setattr(scorer, "BoundGraph", lambda *a: bound_graph.BoundGraph(*a[:3], "cpu"))
    return found


def test_one_thread_loads_runs_and_frees_for_every_caller(uses, original_store, records, expected):
    loaded = scorer.Scorer(Store(original_store).bundle(), "cuda")
    sizes = [300, 1, 8, 9] * 3
    batches = [encode_records(loaded.encoder, records[:size]) for size in sizes]
    with ThreadPoolExecutor(4) as pool:
        for size, found in zip(sizes, pool.map(loaded.score, batches), strict=True):
            np.testing.assert_allclose(found, expected["v1"][:size], atol=1e-5)
    del loaded
    on_device(int)
    assert {thread for thread, _ in uses} == {"device"}
    assert uses[-1] == ("device", "freed")


def test_requests_pass_between_the_steps_of_a_load(uses, original_store, records, monkeypatch):
    serving = scorer.Scorer(bundle := Store(original_store).bundle(), "cuda")
    encoded, answers = encode_records(serving.encoder, records[:1]), []

    def after_a_request(step, *arguments):
        if step.__name__ == "upload":
            answers.append(pool.submit(serving.score, encoded).result(10))
        return on_device(step, *arguments)

    monkeypatch.setattr(bound_graph, "on_device", after_a_request)
    with ThreadPoolExecutor(1) as pool:
        scorer.Scorer(bundle, "cuda")
    assert len(answers) >= serving.table.nbytes // 1000 > 1


def test_waiting_requests_fill_the_device_s_batch(uses, original_store, records, expected):
    store = Store(original_store)
    version = LoadedVersion(
        scorer.Scorer(store.bundle(), "cuda"), read_memory(store), Tally(Failures()), None
    )
    columns = {name: [record[name] for record in records[:150]] for name in records[0]}
    request = JsonPayload(json.dumps({"columns": columns}).encode()).decode(version.layouts, 1000)
    assert request.is_light
    uses.clear()

    async def four():
        batcher, (part,) = Batcher(), request.parts
        return await asyncio.gather(*(batcher.score(version, "active", part) for _ in range(4)))

    for scores in asyncio.run(four()):
        np.testing.assert_allclose(scores.probabilities, expected["v1"][:150], atol=1e-5)
    assert len(uses) == 2  # The first is scored at once.
