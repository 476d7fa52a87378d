"""One input tensor of the Open Inference Protocol, read some rows at a time."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Bytes, Int, Ints, kernel
from model_store.common.errors import quoted
from model_store.features.requests.json_text import JsonArray
from model_store.features.requests.limits import check_values

_DTYPES = {"BOOL": "?", "FP16": "<f2", "BF16": "<u2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{sign}INT{8 * size}": f"<{'u' if sign else 'i'}{size}"
    for sign in ("", "U")
    for size in (1, 2, 4, 8)
}
# From here on, a narrow float skips whole numbers.
_FIRST_GAP = {"FP16": 2**11, "BF16": 2**8, "FP32": 2**24}
# NumPy keeps the GIL while it writes floats as text.
_FLOATS_AT_A_TIME = 1024

Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Parameters(msgspec.Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Shape(NamedTuple):
    rows: Size
    width: Size = 1


class Input(msgspec.Struct):
    name: str
    shape: Shape
    datatype: str
    data: msgspec.Raw = msgspec.Raw(b"[]")
    parameters: Parameters | None = None


class TensorColumn(NamedTuple):
    width: int
    most_values: int  # In any one row
    bounds: Ints | None  # Where its rows lie in the body, if they differ in length
    read: Callable[[range], list[Any]]  # Some rows' elements, flat

    def values(self, span: range) -> list[Any]:
        """A value for each of these rows."""
        width = self.width
        if not width:
            return [()] * len(span)
        flat = self.read(span)
        if len(flat) != len(span) * width:
            raise ValueError(f"its rows do not have {width} elements each")
        return flat if width == 1 else [flat[at : at + width] for at in range(0, len(flat), width)]


def _check_filled(elements: int, shape: Shape) -> None:
    if elements != math.prod(shape):
        raise ValueError(f"{elements} elements do not fill the shape {list(shape)}")


def _json_column(tensor: Input) -> TensorColumn:
    rows, width = tensor.shape
    is_nested = bytes(memoryview(tensor.data)[1:64]).lstrip().startswith(b"[")
    array = JsonArray.scan(tensor.data, rows, 1 if is_nested else max(width, 1))
    _check_filled(array.elements * (width if is_nested else 1), tensor.shape)

    def read(span: range) -> list[Any]:
        items = array.decode(span)
        if not is_nested:
            return items
        if not all(isinstance(row, list) and len(row) == width for row in items):
            raise ValueError(f"its rows do not have {width} elements each")
        return [item for row in items for item in row]

    return TensorColumn(width, array.most_values, array.bounds if width else None, read)


@kernel
def _text_bounds(raw: Bytes, rows: Int, width: Int) -> tuple[Ints, int, int]:
    """Each element follows its length. Also returns how many there are, and where they end."""
    bounds = np.zeros(rows + 1, np.int64)
    position = elements = 0
    while position + 4 <= len(raw):
        length = 0
        for place in range(4):
            length |= int(np.int64(raw[position + place])) << 8 * place
        position += 4 + length
        elements += 1
        if elements % width == 0:
            bounds[min(elements // width, rows)] = position
    return bounds, elements, position


def _text_column(tensor: Input, raw: memoryview) -> TensorColumn:
    rows, width = tensor.shape
    bounds, elements, end = _text_bounds(np.frombuffer(raw, np.uint8), rows, max(width, 1))
    if end != len(raw):
        raise ValueError("an element runs past the tensor's end")
    _check_filled(elements, tensor.shape)

    def read(span: range) -> list[Any]:
        texts = []
        position, stop = int(bounds[span.start]), int(bounds[span.stop])
        while position < stop:
            start = position + 4
            position = start + int.from_bytes(raw[position:start], "little")
            texts.append(str(raw[start:position], "utf-8"))
        return texts

    return TensorColumn(width, width, bounds, read)


def _widened(narrow: np.ndarray) -> list[float]:
    """Through text, so that 0.1 stays 0.1."""
    steps = range(0, len(narrow), _FLOATS_AT_A_TIME)
    pieces = (narrow[at : at + _FLOATS_AT_A_TIME].astype(str).astype(np.float64) for at in steps)
    return [value for piece in pieces for value in piece.tolist()]


def _number_column(tensor: Input, raw: memoryview, is_exact: bool) -> TensorColumn:
    datatype, width = tensor.datatype, tensor.shape.width
    every_number = np.frombuffer(raw, _DTYPES[datatype])
    _check_filled(len(every_number), tensor.shape)

    def read(span: range) -> list[Any]:
        numbers = every_number[span.start * width : span.stop * width]
        if datatype == "BF16":  # The upper half of a float32
            numbers = (numbers.astype(np.uint32) << 16).view(np.float32)
        if numbers.dtype.kind != "f":
            return list(numbers.tolist())
        gap = _FIRST_GAP.get(datatype)
        if gap and is_exact and (np.abs(numbers[np.isfinite(numbers)]) >= gap).any():
            raise ValueError(f"{datatype} cannot hold these ids exactly; send INT64 or BYTES")
        floats = _widened(numbers) if gap else numbers.tolist()
        return [str(value) if math.isinf(value) else value for value in floats]  # JSON has none.

    return TensorColumn(width, width, None, read)


def open_column(tensor: Input, raw: memoryview | None, is_exact: bool) -> TensorColumn:
    """`raw` is its binary data, if any. `is_exact` says that rounding would change its values."""
    if tensor.datatype != "BYTES" and tensor.datatype not in _DTYPES:
        raise ValueError(f"the datatype {quoted(tensor.datatype)} is not supported")
    check_values(tensor.shape.width)
    if raw is None:
        return _json_column(tensor)
    if tensor.datatype == "BYTES":
        return _text_column(tensor, raw)
    return _number_column(tensor, raw, is_exact)
