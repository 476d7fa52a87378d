"""The CUDA path: the table stays on the device, and each batch size replays a captured graph."""

import weakref
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from model_store.common.compiled import FloatMatrix, IdMatrix
from model_store.features.requests.limits import BATCH_RECORDS, PART_SLOTS
from model_store.scoring.device_thread import on_device, start_on_device
from model_store.scoring.runtime import (
    IDS,
    OUTPUT,
    TABLE,
    WEIGHTS,
    Device,
    copy_to_device,
    open_session,
)

_BATCH_SIZES = (16384, 4096, 1024, 512, BATCH_RECORDS, 16)  # The largest sizes ORT's arena.
_UPLOAD_BYTES = 2 << 20


class _Buffers(NamedTuple):
    staged: tuple[IdMatrix, FloatMatrix]  # Rows past a batch's end are left from earlier ones.
    inputs: list[ort.OrtValue]
    logits: ort.OrtValue
    binding: ort.IOBinding
    options: ort.RunOptions


class _Resident:
    """What lies on the device. Only the device's thread touches it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[int, _Buffers] = {}

    def open(self, graph: bytes, table_shape: tuple[int, ...]) -> None:
        self._session = open_session(graph, self._device, threads=1, capture=True)
        self._table = self._allocate(table_shape, np.float32)

    def _allocate(self, shape: tuple[int, ...], kind: type[np.generic]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, kind, self._device, 0)

    def upload(self, rows: FloatMatrix, first: int) -> None:
        copy_to_device(rows, self._device, self._table.data_ptr() + first * rows.strides[0])

    def bind(self, size: int, slots: int) -> None:
        staged = np.zeros((size, slots), np.int32), np.zeros((size, slots), np.float32)
        inputs = [self._allocate(array.shape, array.dtype.type) for array in staged]
        logits = self._allocate((size, *self._session.get_outputs()[0].shape[1:]), np.float32)
        binding, options = self._session.io_binding(), ort.RunOptions()
        for name, value in zip((TABLE, IDS, WEIGHTS), (self._table, *inputs), strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(OUTPUT, logits)
        options.add_run_config_entry("gpu_graph_id", str(size))
        self._buffers[size] = _Buffers(staged, inputs, logits, binding, options)

    def run(self, ids: IdMatrix, slot_weights: FloatMatrix) -> NDArray[np.float32]:
        records = len(ids)
        buffers = self._buffers[min(size for size in self._buffers if size >= records)]
        for values, staged, buffer in zip(
            (ids, slot_weights), buffers.staged, buffers.inputs, strict=True
        ):
            if records < len(staged):
                staged[:records] = values
            buffer.update_inplace(staged if records < len(staged) else values)
        self._session.run_with_iobinding(buffers.binding, buffers.options)
        logits: NDArray[np.float32] = buffers.logits.numpy()[:records].copy()
        return logits

    def free(self) -> None:
        self.__dict__.clear()


class BoundGraph:
    """Runs on the CPU as well, without the capture, which lets any machine test it."""

    def __init__(self, graph: bytes, table: FloatMatrix, slots: int, device: Device) -> None:
        self._resident = resident = _Resident(device)
        weakref.finalize(self, start_on_device, resident.free).atexit = False
        on_device(resident.open, graph, table.shape)
        step = max(_UPLOAD_BYTES // table.strides[0], 1)
        for first in range(0, len(table), step):
            # Copied here, so that the device's thread never waits for the disk
            on_device(resident.upload, table[first : first + step].copy(), first)
        sizes = [
            size for size in _BATCH_SIZES if size * slots <= PART_SLOTS or size <= BATCH_RECORDS
        ]
        self.most_records = sizes[0]
        for size in sizes:
            on_device(resident.bind, size, slots)
            for _ in range(3):  # ONNX Runtime allocates in its first runs, then captures.
                self(np.zeros((size, slots), np.int32), np.zeros((size, slots), np.float32))

    def __call__(self, ids: IdMatrix, slot_weights: FloatMatrix) -> NDArray[np.float32]:
        """Logits of at most `most_records`. Gather checks no range on CUDA: the ids must come
        from the encoder."""
        return on_device(self._resident.run, ids, slot_weights)
