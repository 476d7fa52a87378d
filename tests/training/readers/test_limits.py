"""Small files that stand for far more than memory holds."""

import gzip
import os
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.processes import CTRSERVE


def packed(start, repeated, megabytes):
    """A gzip file may be several, one after another."""
    piece = gzip.compress(repeated * ((16 << 20) // len(repeated)))
    return lambda path: path.write_bytes(gzip.compress(start) + piece * (megabytes // 16))


def one_value_many_times(path):
    column = pa.DictionaryArray.from_arrays(np.zeros(16_000, np.int32), ["x" * 2**20])
    table = pa.table({"text": column, "click": np.arange(16_000) % 2})
    pq.write_table(table, path, compression="zstd", store_schema=False, write_statistics=False)


def wide(path):
    names = ",".join(f"c{n}" for n in range(2000))
    path.write_text(f"click,{names}\n" + f"0{',1' * 2000}\n" * 3000)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (packed(b"click,a\n0,", b"x", 4096), "line 2 passes the limit of 4 MB"),
        (packed(b'{"click":0,"a":"', b"x", 4096), "line 1 passes the limit of 32 MB"),
        (packed(b"click,a\n", b"0," + b"x" * 1000 + b"\n", 1024), "expands past the limit"),
        (packed(b'{"click":0,"a":[', b"[],", 16), "limit of 1,048,576 values"),
        (one_value_many_times, "expands past the limit"),
        (wide, "the limit is 1,024"),
    ],
    ids=["a CSV line", "a JSON line", "rows", "lists", "a dictionary", "columns"],
)
def test_each_is_refused_under_a_cap_of_1_gb(tmp_path, write, message):
    write(tmp_path / "log")
    command = ["prlimit", f"--data={2**30}", *CTRSERVE, "inspect", tmp_path / "log"]
    env = os.environ | {"OMP_NUM_THREADS": "2"}  # Each thread's stack and buffers count.
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert done.returncode == 2
    assert message in done.stderr
