"""Two logging replicas under odd traffic, swaps and kill -9, and an audit of what they joined."""

import csv
import io
import json
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from harness import traffic
from harness.processes import CTRSERVE, free_port, wait_for
from harness.server import TOKEN, Server

WINDOW_SECONDS = 3
_KEY = {"Authorization": f"Bearer {TOKEN}"}
_CLIENTS = 3
_KINDS = ["worker", "monitor", "job worker", "replica"]


class Soak:
    """The store has the versions v1 and v2 of `traffic`'s fields."""

    def __init__(self, store, seed):
        self.store = store
        self.seed = seed
        self.counts = Counter()
        self.served = {}  # By request id: the version and the probabilities
        # (request id, index) of what was acknowledged, and of all that was sent
        self.shown, self.clicked, self.sent_shown, self.sent_clicked = set(), set(), set(), set()
        self._stopping = threading.Event()
        self._ports = [free_port(), free_port()]
        self.servers = []

    def _start(self, place):
        return Server(
            self.store.root,
            port=self._ports[place],
            workers=1 + place,
            job_worker=not place,
            log_impressions=True,
            feedback_key=TOKEN,
            attribution_seconds=WINDOW_SECONDS,
        )

    def __enter__(self):
        for place in range(2):
            self.servers.append(self._start(place))
        return self

    def __exit__(self, *problem):
        for server in self.servers:
            server.__exit__(*problem)

    def _any_replica(self, chance):
        return chance.choice(self.servers).client

    def _send_event(self, chance, request_id, shown, clicked):
        rows = {(request_id, at) for at in [*shown, *clicked]}
        clicks = {(request_id, at) for at in clicked}
        self.sent_shown |= rows
        self.sent_clicked |= clicks
        event = {"request_id": request_id, "shown": shown, "clicked": clicked}
        reply = self._any_replica(chance).post("/feedback", json=event, headers=_KEY)
        assert reply.status_code in (200, 503), reply.text
        outcomes = [name for name, count in reply.json().items() if count == 1]
        self.counts.update(outcomes)
        if outcomes == ["accepted"]:
            self.shown |= rows
            self.clicked |= clicks

    def _client(self, number):
        chance = random.Random(f"{self.seed} {number}")
        records = traffic.plain_records(1000, number)
        due = []  # Clicks that come later, some of them too late
        while not self._stopping.is_set():
            with suppress(httpx.TransportError):
                size = chance.choice([1, 1, 3, 20, 300])
                chosen = [r | {"index": at} for at, r in enumerate(chance.sample(records, size))]
                reply = traffic.odd_request(chosen, chance).send(self._any_replica(chance))
                assert reply.status_code in (200, 503), reply.text
                if reply.is_success:
                    request_id, version, scores = traffic.scores_in(reply)
                    self.served[request_id] = version, scores
                    shown = chance.sample(range(size), min(size, 40))
                    clicked = [at for at in shown if chance.random() < scores[at]]
                    delay = chance.uniform(0, 1.5 * WINDOW_SECONDS)
                    due.append((time.monotonic() + delay, request_id, [], clicked))
                    for _ in range(chance.choice([1, 1, 2])):
                        self._send_event(chance, request_id, shown, [])
                due.sort(reverse=True)
                while due and due[-1][0] < time.monotonic():
                    self._send_event(chance, *due.pop()[1:])
            time.sleep(0.01)

    def _swap(self):
        chance = random.Random(self.seed)
        while not self._stopping.wait(1):
            with suppress(httpx.TransportError):
                version = chance.choice(["v1", "v2"])
                reply = chance.choice(self.servers).admin.post(f"/models/{version}/activate")
                self.counts["swaps"] += reply.is_success

    def _holders(self, lock_name):
        """Our processes that have a file of the store open, or wait for its lock."""
        family = [member for server in self.servers for member in server.family()]
        holders = []
        for member in family:
            with suppress(psutil.Error):
                if any(lock_name in file.path for file in member.open_files()):
                    holders.append(member)
        return holders

    def _kill(self, kind, chance):
        if kind == "replica":
            place = chance.randrange(2)
            self.servers[place].kill()
            self.servers[place] = self._start(place)
        else:
            lock = {"worker": "/workers/", "monitor": "/monitor", "job worker": "/job-runner"}[kind]
            whole = {server.process.pid for server in self.servers}
            victims = wait_for(lambda: [p for p in self._holders(lock) if p.pid not in whole])
            with suppress(psutil.NoSuchProcess):
                chance.choice(victims).kill()
        self.counts[f"killed: {kind}"] += 1

    def run(self, rounds):
        """Each round kills one process of each kind."""
        chance = random.Random(self.seed)
        with ThreadPoolExecutor(_CLIENTS + 1) as pool:
            work = [pool.submit(self._client, number) for number in range(_CLIENTS)]
            work.append(pool.submit(self._swap))
            try:
                for _ in range(rounds):
                    for kind in chance.sample(_KINDS, len(_KINDS)):
                        time.sleep(chance.uniform(1, 3))
                        self._kill(kind, chance)
                time.sleep(WINDOW_SECONDS)
            finally:
                self._stopping.set()
            for each in work:
                each.result()
        wait_for(lambda: not self.store.paths.unjoined_files())

    def audit(self, folder):
        """Asserts every promise, and returns how many rows were joined."""
        export = self.servers[0].admin.get("/feedback/export").raise_for_status().content
        rows = [json.loads(line) for line in export.splitlines()]
        joined = [(row["_request_id"], row["index"]) for row in rows]
        clicked = {place for place, row in zip(joined, rows, strict=True) if row["_clicked"]}
        assert len(joined) == len(set(joined))
        assert self.shown <= set(joined) <= self.sent_shown
        assert self.clicked <= clicked <= self.sent_clicked
        assert not self.store.paths.damaged_files()

        (folder / "export.jsonl").write_bytes(export)
        rescored = {}
        for version in ("v1", "v2"):
            command = [*CTRSERVE, "score", folder / "export.jsonl", "--store", self.store.root]
            done = subprocess.run([*command, "--version", version], capture_output=True, text=True)
            assert not done.returncode, done.stderr
            rescored[version] = [r["probability"] for r in csv.DictReader(io.StringIO(done.stdout))]
        for row, (request_id, index) in enumerate(joined):
            version, probabilities = self.served[request_id]
            assert abs(float(rescored[version][row]) - probabilities[index]) < 1e-6, rows[row]
        return len(rows)
