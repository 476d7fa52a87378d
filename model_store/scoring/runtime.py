"""ONNX Runtime sessions on the device that was asked for, and no other."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from model_store.common.errors import UserError
from model_store.scoring.device_thread import on_device

Device = Literal["cpu", "cuda"]
INPUT, OUTPUT = "embeddings", "logits"
TABLE, IDS, WEIGHTS = "table", "ids", "weights"
_CUDA = "CUDAExecutionProvider"
# One Identity node, from the float tensor `x` to `y`
_COPYING_GRAPH = bytes.fromhex(
    "08083a2b0a100a017812017922084964656e746974791201675a090a0178"
    "12040a02080162090a017912040a02080142040a001011"
)


def open_session(
    graph: bytes | Path, device: Device, threads: int, capture: bool = False
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Memory plans are kept for each batch size, and batch sizes vary freely.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, int8 sums would saturate, and so differ from one CPU to another.
    options.add_session_config_entry("session.x64quantprecision", "1")
    cuda_options = {"use_tf32": 0, "enable_cuda_graph": int(capture)}
    provider = (_CUDA, cuda_options) if device == "cuda" else "CPUExecutionProvider"
    session = ort.InferenceSession(graph, options, [provider], enable_fallback=False)
    if device == "cuda" and _CUDA not in session.get_providers():
        raise UserError("ONNX Runtime could not start its CUDA provider; its log says why")
    return session


def load_graph(
    graph: bytes | Path, threads: int
) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
    """A function on the CPU from embeddings (records, fields, width) to logits (records,)."""
    run = open_session(graph, "cpu", threads).run
    return lambda embeddings: run([OUTPUT], {INPUT: embeddings})[0]


@cache
def _copier(device: Device) -> ort.InferenceSession:
    return open_session(_COPYING_GRAPH, device, threads=1)


def copy_to_device(values: NDArray[np.float32], device: Device, address: int) -> None:
    """Through a graph, since an OrtValue can be written only as a whole."""
    binding = _copier(device).io_binding()
    binding.bind_cpu_input("x", values)
    binding.bind_output("y", device, 0, np.float32, values.shape, address)
    _copier(device).run_with_iobinding(binding)


def choose_device(wanted: str) -> tuple[Device, str]:
    """The device for `auto`, `cpu` or `cuda`, and why."""
    if wanted == "cpu":
        return "cpu", "as asked"
    if _CUDA not in ort.get_available_providers():
        reason = "this ONNX Runtime has no CUDA provider; onnxruntime-gpu has one"
    else:
        try:
            ort.preload_dlls()
            on_device(_copier, "cuda")
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            reason = str(error).strip()
        else:
            return "cuda", "the CUDA provider started"
    if wanted == "cuda":
        raise UserError(f"Cannot use --device cuda: {reason}.")
    return "cpu", reason
