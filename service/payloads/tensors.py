"""Requests of the Open Inference Protocol, with a tensor for each raw field, as JSON requests."""

import math
import struct
from typing import Annotated, Any

import msgspec
import numpy as np

from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.requests import MAX_KEYS, check_count
from model_store.features.schema import Schema
from model_store.features.types.base import Field

_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{sign}INT{8 * size}": f"<{'u' if sign else 'i'}{size}"
    for sign in ("", "U")
    for size in (1, 2, 4, 8)
}
Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Parameters(msgspec.Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: str
    data: list[Any] = []
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class Inference(msgspec.Struct):
    inputs: Annotated[list[_Input], msgspec.Meta(min_length=1, max_length=MAX_KEYS)]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


def _unpack(tensor: _Input, raw: memoryview) -> list[Any]:
    if tensor.datatype != "BYTES":
        return list(np.frombuffer(raw, _DTYPES[tensor.datatype]).tolist())
    texts = []
    position = 0
    while position < len(raw):
        end = position + 4 + struct.unpack_from("<I", raw, position)[0]
        if end > len(raw):
            raise ValueError("an element runs past the tensor's end")
        texts.append(str(raw[position + 4 : end], "utf-8"))
        position = end
    return texts


def _column(tensor: _Input, raw: memoryview | None, field: Field | None) -> list[Any]:
    """A value for each record."""
    if tensor.datatype != "BYTES" and tensor.datatype not in _DTYPES:
        raise ValueError(f"the datatype {quoted(tensor.datatype)} is not supported")
    if raw is None:
        values = [v for item in tensor.data for v in (item if isinstance(item, list) else [item])]
    else:
        values = _unpack(tensor, raw)
    if len(values) != math.prod(tensor.shape):
        raise ValueError(f"{len(values)} elements do not fill the shape {tensor.shape}")
    if raw is not None and tensor.datatype in ("FP16", "FP32"):
        narrow = np.frombuffer(raw, _DTYPES[tensor.datatype])
        if field and field.is_exact and (np.spacing(np.abs(narrow)) > 1).any():
            raise ValueError(
                f"{tensor.datatype} cannot hold these ids exactly; send INT64 or BYTES"
            )
        values = narrow.astype(str).astype(np.float64).tolist()  # So that 0.1 stays 0.1
    if tensor.datatype.startswith("FP"):  # JSON has no infinity.
        values = [str(v) if isinstance(v, float) and math.isinf(v) else v for v in values]
    width = math.prod(tensor.shape[1:])
    return (
        values
        if width == 1
        else [values[row * width : (row + 1) * width] for row in range(tensor.shape[0])]
    )


def to_json_request(
    inference: Inference, binary: memoryview, schema: Schema, max_records: int
) -> bytes:
    """The same request for /predict. A tensor of one row among longer ones is context."""
    records = max(tensor.shape[0] for tensor in inference.inputs)
    check_count(records, max_records)
    fields = {fold_name(field.name): field for field in schema.fields}
    columns, context = {}, {}
    for tensor in inference.inputs:
        raw = None
        if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
            raw, binary = binary[:size], binary[size:]
        try:
            if tensor.name in columns or tensor.name in context:
                raise ValueError("it was sent twice")
            values = _column(tensor, raw, fields.get(fold_name(tensor.name)))
            if len(values) == records:
                columns[tensor.name] = values
            elif len(values) == 1:
                context[tensor.name] = values[0]
            else:
                raise ValueError(f"it has {len(values)} rows, and another has {records}")
        except (ValueError, struct.error) as error:
            raise UserError(f"Input {quoted(tensor.name)}: {error}.") from None
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return msgspec.json.encode({"records": rows, "context": context})
