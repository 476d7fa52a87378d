"""Simulated users change their tastes; the service notices, retrains and recovers.

Everything here is synthetic. Run it from the repository's root:

    .venv/bin/python -m examples.feedback_loop

While it runs, the console that it names shows the same story.
"""

import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path

from harness.processes import CTRSERVE
from harness.server import TOKEN, Server
from training.synthetic import shop

CANDIDATES, SHOWN = 50, 25
FEEDBACK_KEY = "example-feedback-key"
seeds = count(100)


def visit(server, world, pages=20):
    """Score some pages of candidates, show half of each, and report what was clicked."""
    events = []
    for page in world.sample(pages * CANDIDATES, next(seeds))[0].to_batches(CANDIDATES):
        reply = server.client.post(
            "/predict", json={"records": page.drop_columns("click").to_pylist()}
        )
        clicked = [at for at in range(SHOWN) if page["click"][at].as_py()]
        events.append(
            {
                "request_id": reply.raise_for_status().json()["request_id"],
                "shown": list(range(SHOWN)),
                "clicked": clicked,
            }
        )
    server.client.post(
        "/feedback", json={"events": events}, headers={"Authorization": f"Bearer {FEEDBACK_KEY}"}
    ).raise_for_status()


def run_for(server, world, seconds, until=lambda: False):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not until():
        visit(server, world)


def report(server, moment):
    drift = server.admin.get("/drift").json()
    (live,) = (
        each
        for each in server.admin.get("/live").json()["versions"]
        if each["version"] == drift["version"]
    )
    worst, loss = max(drift["fields"], key=lambda field: field["psi"]), live["logloss"]
    print(
        f"{moment:<17} {live['version']}  log loss {loss['value']:.3f} "
        f"({loss['low']:.3f} to {loss['high']:.3f})  "
        f"AUC {live['auc']['value']:.3f}  largest drift: {worst['name']} {worst['psi']:.2f}"
    )
    return loss


def main():
    with tempfile.TemporaryDirectory() as folder:
        store, fit = Path(folder, "store"), Path(folder, "fit.toml")
        fit.write_text("[fit]\nadapt = false\n")
        log = shop().write_csv(Path(folder, "log.csv"), 30_000)
        subprocess.run(
            [*CTRSERVE, "train", log, "--store", store, "--config", fit],
            check=True,
            capture_output=True,
        )
        windows = {"attribution_seconds": 3, "monitor_seconds": 8}
        with Server(
            store, job_worker=True, log_impressions=True, feedback_key=FEEDBACK_KEY, **windows
        ) as server:
            print(f"Console: {server.url}/console, with the token {TOKEN}")
            run_for(server, shop(), 12)
            before = report(server, "Before the shift")
            shifted = shop(shift=0.8)
            run_for(server, shifted, 18)
            worse = report(server, "After the shift")

            server.admin.put(
                "/schedule", json={"every_seconds": 1, "last_seconds": 18}
            ).raise_for_status()
            run_for(
                server,
                shifted,
                180,
                until=lambda: server.admin.get("/models").json()["active"] != "v1",
            )
            server.admin.delete("/schedule").raise_for_status()
            run_for(server, shifted, 12)
            print(
                next(
                    job["reason"]
                    for job in server.admin.get("/jobs").json()["jobs"]
                    if job["activated"]
                )
            )
            recovered = report(server, "After retraining")
            print(f"{server.metric('requests_total', route='/predict'):,.0f} scored, none failed.")
    if not before["high"] < worse["low"] > recovered["high"]:
        raise SystemExit("The log loss did not rise and fall as expected.")


if __name__ == "__main__":
    main()
