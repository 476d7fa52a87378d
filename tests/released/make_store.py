"""Makes a small, used store from synthetic logs, through a release's command line and HTTP API.

    ORT_DISABLE_TELEMETRY=1 python -m tests.released.make_store CHECKOUT OUTPUT.tar.xz

The archive holds `store/` and `expected.json`: what that release answered about it.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import tomli_w

from harness.processes import CTRSERVE, wait_for
from harness.server import Server
from harness.traffic import labelled_records

COLUMNS = {"page": {"type": "hashed", "buckets": 16}}
SMALL = {"hidden": [8]}
# Every backbone's weights are a stored format, which a warm start reads.
NETWORKS = {
    "dcap": SMALL,
    "autofm": {"order": 3, "search": {"steps": 20, "threshold": 0.3}},
    "autodeepfm": SMALL | {"search": {"steps": 20, "threshold": 0.3}},
    "fnn": SMALL | {"rbm_steps": 5},
    "snn": SMALL | {"pretraining_steps": 5},
    "lr": {},
    "fm": {},
    "deepfm": SMALL,
    "dcn": SMALL,
    "dcnv2": SMALL | {"layers": 1},
    "xdeepfm": SMALL | {"layers": 1},
    "autoint": SMALL,
    "ipnn": SMALL,
}


def as_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def _train(folder, env, **config):
    settings = {"width": 2, "columns": COLUMNS, "fit": {"adapt": False, "epochs": 6}} | config
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    command = [*CTRSERVE, "train", "day.jsonl", "--config", "config.toml", "--store", "store"]
    subprocess.run(["env", *env, *command], cwd=folder, check=True, capture_output=True)


def _show_and_click(server, records):
    """Returns the rows that the feedback should become, without their time."""
    for first in range(0, len(records), 50):
        page = [dict(record) for record in records[first : first + 50]]
        clicked = [at for at, record in enumerate(page) if record.pop("click")]
        request_id = server.predict(page, context={"site": "shop"})["request_id"]
        event = {"request_id": request_id, "shown": list(range(len(page))), "clicked": clicked}
        headers = {"Authorization": "Bearer key"}
        server.client.post("/feedback", json=event, headers=headers).raise_for_status()
    return records


def _use(folder, env):
    store, traffic = folder / "store", labelled_records(900, 2)
    options = {
        "prefix": ["env", "-C", folder, *env],
        "log_impressions": True,
        "feedback_key": "key",
    }
    with Server(store, job_worker=True, attribution_seconds=2, **options) as server:
        upload = server.admin.post(
            "/datasets", content=as_json_lines(labelled_records(6000, 1))
        ).json()
        job = server.admin.post("/retrain", json={"dataset": upload["dataset"]}).json()
        assert server.wait_for_job(job["job_id"])["activated"]
        joined = _show_and_click(server, traffic[:600])
        wait_for(lambda: server.admin.get("/feedback/export").text.count("\n") == len(joined))
        wait_for(lambda: server.admin.get("/live").json()["versions"])
    with Server(store, **options) as server:
        pending = _show_and_click(server, traffic[600:])
        schedule = {"every_seconds": 86400, "min_new_rows": 10**6, "settings": {"seed": 1}}
        server.admin.put("/schedule", json=schedule).raise_for_status()
        server.admin.put("/shadow", json={"version": "v2"}).raise_for_status()
        replies = {
            path: server.admin.get(path).json()
            for path in ("/models", "/jobs", "/schedule", "/audit")
        }
    del replies["/models"]["workers"]
    return {"joined": joined, "pending": pending, "replies": replies}


def _scores(folder, env, records):
    (folder / "records.jsonl").write_text(as_json_lines(records))
    scores = {}
    for bundle in (folder / "store/versions").iterdir():
        command = [
            *CTRSERVE,
            "score",
            "records.jsonl",
            "--store",
            "store",
            "--version",
            bundle.name,
        ]
        printed = subprocess.check_output(["env", *env, *command], cwd=folder, text=True)
        scores[bundle.name] = list(map(float, printed.split()[1:]))
    return scores


def main(checkout, output):
    env = [f"PYTHONPATH={Path(checkout).absolute()}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "day.jsonl").write_text(as_json_lines(labelled_records(6000, 0)))
        _train(folder, env, frnet={"hidden": 8})
        for model, network in NETWORKS.items():
            _train(folder, env, model=model, network=network)
        expected = _use(folder, env)
        expected["records"] = labelled_records(20, 3)
        expected["records"][0] |= {"item_id": "new", "history": ["new"], "taste": None}
        expected["scores"] = _scores(folder, env, expected["records"])
        (folder / "expected.json").write_text(json.dumps(expected))
        shutil.rmtree(folder / "store/workers")  # Its files are named after this host.
        with tarfile.open(output, "w:xz") as archive:
            for member in ("store", "expected.json"):
                archive.add(folder / member, member)


if __name__ == "__main__":
    main(*sys.argv[1:])
