import json
import subprocess
import sys
from pathlib import Path

from harness.server import TOKEN, Server


def test_schemathesis_finds_no_server_error(store, tmp_path):
    with Server(store.root, log_impressions=True, feedback_key=TOKEN) as server:
        options = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "15",
            "--seed",
            "1",
            "--generation-database",
            "none",
        ]
        command = [
            Path(sys.executable).with_name("st"),
            "run",
            f"{server.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {TOKEN}",
            *options,
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert done.returncode == 0, done.stdout[-5000:]
        assert server.metric("requests_total") > 500
        assert not [
            line for line in server.output.splitlines() if json.loads(line)["level"] == "error"
        ]
