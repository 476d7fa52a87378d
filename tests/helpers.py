"""Running commands, and writing logs, for the tests."""

import csv
import io
import json
import shutil
import signal
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pyarrow.parquet as pq
import tomli_w
from click.testing import CliRunner

from ctrserve.cli import commands
from harness.processes import wait_for
from model_store.bundle import file_names
from model_store.common.files import locked
from model_store.features.cells import values
from model_store.features.cells.from_json import values_to_cells
from model_store.features.schema import make_field
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.store import Store
from training.data.intake import read_intake
from training.data.prepare import prepare
from training.jobs import job as job_module
from training.models.base import Shape
from training.synthetic.living_shop import LivingShop

QUICK = {"adapt": False, "epochs": 3, "batch_size": 256}
LARGE_STEPS = {"batch_size": 1024}  # For lineages that many retrains go on from


def ctrserve(*arguments):
    """Run a command in this process. A `UserError` comes through as it is."""
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def train(log, store, *arguments, fit=None, **config):
    """A quick `ctrserve train`; keywords go into its config."""
    path = store.parent / "config.toml"
    path.write_text(tomli_w.dumps({"fit": QUICK | (fit or {}), **config}))
    return json.loads(
        ctrserve("train", log, "--store", store, "--config", path, "--json", *arguments).stdout
    )


def score(log, store, *arguments):
    rows = csv.DictReader(io.StringIO(ctrserve("score", log, "--store", store, *arguments).stdout))
    return np.array([float(row["probability"]) for row in rows])


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def records_of(table):
    return table.drop_columns("click").to_pylist()


def category_key(value):
    keys, _, status = values_to_cells([value]).read(values.AS_CATEGORY)
    assert status[0, 0] == values.KNOWN
    return int(keys[0, 0])


def shape_of(fields, width):
    return Shape(tuple(f"f{n}" for n in range(fields)), width)


def queue_retrain(server, content, **settings):
    dataset = server.admin.post("/datasets", content=content).raise_for_status().json()["dataset"]
    reply = server.admin.post("/retrain", json={"dataset": dataset, **settings})
    assert reply.status_code == 202, reply.text
    return reply.json()


def run_queued(store, job, data_dir):
    """A job in this process, as the worker's child runs it."""
    jobs = Jobs(store)
    with locked(store.paths.job_lease(job.job_id)):
        with jobs.editing(job.job_id) as running:
            running.state = "running"
        job_module.run_job(store, job.job_id, data_dir, "cpu")
    return jobs.get(job.job_id)


def run_here(store, path, **settings):
    job = Jobs(store).submit(RetrainRequest(files=[path.name], **settings))
    return run_queued(store, job, path.parent)


def evaluate(log, store, *arguments):
    return json.loads(ctrserve("evaluate", log, "--store", store, "--json", *arguments).stdout)


def prepared(inputs, folder, retrain=None, fields_of=None):
    intake = read_intake(inputs, folder, print, fields_of)
    return prepare(intake, inputs, folder, print, retrain)


def copy_version(store, source="v1"):
    with store.workspace() as folder:
        return store.publish(shutil.copytree(store.bundle(source).path, folder / "bundle"))


def write_parquet(path, table):
    pq.write_table(table, path)
    return path


def weights_of(store, version):
    checksums = Store(store).bundle(version).manifest.checksums
    return checksums[file_names.EMBEDDINGS], checksums[file_names.WEIGHTS]


def field_of(name, kind, **how):
    return make_field({"name": name, "type": kind, **how})


def http_bytes(body, headers, path="/predict"):
    headers = {"Host": "test", "Connection": "close", "Content-Length": len(body)} | headers
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def request_bytes(records):
    return http_bytes(json.dumps({"records": records}).encode(), {})


def send_at_once(server, requests):
    """The raw replies. The server is paused meanwhile, so it finds all the requests waiting."""
    requests = list(requests)
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        connections = [stack.enter_context(socket.create_connection(address)) for _ in requests]
        # On a new connection, which is accepted after all of those
        httpx.get(f"{server.url}/healthz", trust_env=False, timeout=60)
        server.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: server.family()[0].status() == psutil.STATUS_STOPPED)
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        server.process.send_signal(signal.SIGCONT)
        return [connection.makefile("rb").read() for connection in connections]


LOGGING = {"log_impressions": True, "feedback_key": "key"}
FEEDBACK_KEY = {"Authorization": "Bearer key"}


def send_feedback(server, **body):
    return server.client.post("/feedback", json=body, headers=FEEDBACK_KEY)


def feedback(server, **body):
    return send_feedback(server, **body).raise_for_status().json()


def exported(server):
    return [json.loads(line) for line in server.admin.get("/feedback/export").content.splitlines()]


def overwrite(path, content):
    """Even a bundle's read-only file."""
    path.chmod(0o644)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


SHOP = LivingShop(start=1_700_000_000, days=6, users=120)
COUNTERS = [
    "rate_1d(item_id)",
    "shown_2h(item_id)",
    "since_first(item_id)",
    "rate_7d(user_id)",
    "rate_7d(user_id*category)",
    "recent_clicks(user_id*item_id)",
]


def train_living(folder, *arguments, rows=8000, **config):
    """A version with both tables, on the shop's first five days."""
    log, users, items = SHOP.write(folder, rows, last_day=5)
    tables = "--table", users, "--table", f"{items}:item_id"
    return train(log, folder / "store", *tables, "--model", "fm", *arguments, **config)


def send_events(server, records, wait=True):
    return server.client.post(
        "/events", params={"wait": wait}, json={"records": records}, headers=FEEDBACK_KEY
    )
