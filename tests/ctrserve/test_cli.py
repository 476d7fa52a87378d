import subprocess
import sys

import pytest

from harness.processes import CTRSERVE
from harness.server import Server


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["serve", "--device", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "Cannot use --device cuda"),
        (["serve"], {"CTRSERVE_REDIS_ULR": "x"}, "nearest is CTRSERVE_REDIS_URL"),
        (["serve"], {"CTRSERVE_MAX_RECORDS": "many"}, "max_records"),
        (["score", "nothing.csv"], {}, "No file found"),
        (["activate", "../v1"], {}, "no version"),
        (["rollback"], {}, "no earlier active version"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, env, message, store, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run(
        [*CTRSERVE, *arguments, "--store", store.root], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_serving_and_scoring_need_no_torch(store, log, tmp_path, records):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(torch=None, onnx=None)"
    )
    hide = ["env", f"PYTHONPATH={tmp_path}"]
    with Server(store.root, prefix=hide, job_worker=True) as server:
        assert server.scores(records)
    run = [*hide, sys.executable, "-m", "ctrserve"]
    scored, trained = (
        subprocess.run([*run, name, log, "--store", store.root], capture_output=True, text=True)
        for name in ("score", "train")
    )
    assert scored.stdout.startswith("probability\n0.")
    assert trained.returncode == 2
    assert "`train` extra" in trained.stderr


def test_arrow_is_loaded_only_by_what_reads_it():
    """It takes memory in each worker, and training chooses its allocator before it loads."""
    code = "import sys, ctrserve.cli, service.app; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
