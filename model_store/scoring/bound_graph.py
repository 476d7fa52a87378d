"""The CUDA path: the table stays on the device, and each batch size replays a captured graph."""

import threading
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from model_store.common.compiled import FloatMatrix, IdMatrix
from model_store.scoring.runtime import IDS, OUTPUT, TABLE, WEIGHTS, Device, open_session

BATCH_SIZES = (8, 64, 256, 1024, 4096, 16384)
# Held for every use of the device: a capture fails if another thread uses it meanwhile, and a
# captured graph cannot be replayed by two callers at once.
_DEVICE = threading.RLock()


class _Buffers(NamedTuple):
    ids: ort.OrtValue
    slot_weights: ort.OrtValue
    logits: ort.OrtValue
    binding: ort.IOBinding
    options: ort.RunOptions


class BoundGraph:
    """Runs on the CPU as well, without the capture, which lets any machine test it."""

    def __init__(
        self,
        graph: bytes,
        table: FloatMatrix,
        slots: int,
        device: Device,
        sizes: tuple[int, ...] = BATCH_SIZES,
    ) -> None:
        self._device = device
        with _DEVICE:
            self._session = open_session(graph, device, threads=1, capture=True)
            self._table = self._on_device(table)
        self._buffers = {size: self._bind(size, slots) for size in sizes}
        for size in sizes:
            for _ in range(3):  # ONNX Runtime allocates in its first runs, then captures.
                self(np.zeros((size, slots), np.int32), np.zeros((size, slots), np.float32))

    def _on_device(self, array: NDArray[np.generic]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, self._device, 0)

    def _bind(self, size: int, slots: int) -> _Buffers:
        with _DEVICE:
            outcomes = self._session.get_outputs()[0].shape[1:]
            buffers = _Buffers(
                self._on_device(np.zeros((size, slots), np.int32)),
                self._on_device(np.zeros((size, slots), np.float32)),
                self._on_device(np.zeros((size, *outcomes), np.float32)),
                self._session.io_binding(),
                ort.RunOptions(),
            )
            for name, value in (
                (TABLE, self._table),
                (IDS, buffers.ids),
                (WEIGHTS, buffers.slot_weights),
            ):
                buffers.binding.bind_ortvalue_input(name, value)
            buffers.binding.bind_ortvalue_output(OUTPUT, buffers.logits)
        buffers.options.add_run_config_entry("gpu_graph_id", str(size))
        return buffers

    def __call__(self, ids: IdMatrix, slot_weights: FloatMatrix) -> NDArray[np.float32]:
        """Logits of at most the largest batch size. Gather checks no range on CUDA: the ids must
        come from the encoder."""
        records = len(ids)
        size = next(size for size in self._buffers if size >= records)
        buffers = self._buffers[size]
        with _DEVICE:
            for buffer, values in ((buffers.ids, ids), (buffers.slot_weights, slot_weights)):
                padding = np.zeros((size - records, ids.shape[1]), values.dtype)
                buffer.update_inplace(np.concatenate([values, padding]) if len(padding) else values)
            self._session.run_with_iobinding(buffers.binding, buffers.options)
            logits: NDArray[np.float32] = buffers.logits.numpy()[:records].copy()
        return logits

    def __del__(self) -> None:
        with _DEVICE:
            self.__dict__.clear()
