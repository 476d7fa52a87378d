"""Records, columns and data frames as the bodies of requests."""

import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple, Protocol

import msgspec


class Frame(Protocol):
    """A table of pandas, Polars or Arrow, or any other that gives an Arrow stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Record = Mapping[str, Any]
# Records, columns by name, or a table
Rows = Sequence[Record] | Mapping[str, Any] | Frame


class Body(NamedTuple):
    content: bytes
    kind: str


def _plain(value: Any) -> Any:
    """The scalars and arrays of NumPy, pandas, Polars and Arrow."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime | date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(getattr(value, "dtype", None), "kind", "") == "M" and hasattr(value, "item"):
        value = value.astype("datetime64[us]")  # NumPy would give nanoseconds as integers.
    for method in ("to_pylist", "to_list", "tolist", "as_py"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"A value of type {type(value).__name__} cannot be sent.")


to_json = msgspec.json.Encoder(enc_hook=_plain).encode


def json_body(**members: Any) -> Body:
    present = {name: value for name, value in members.items() if value is not None}
    return Body(to_json(present), "application/json")


def is_frame(rows: Rows) -> bool:
    return hasattr(rows, "__arrow_c_stream__")


def _arrow_column(series: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):  # Mixed types go as text, as in a file.
        return pa.array(series.astype("string"))


def arrow_table(frame: Any) -> Any:
    import pyarrow as pa

    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):  # A named index is a column to its owner.
        if any(name and name not in frame for name in frame.index.names):
            frame = frame.reset_index()
        columns = [_arrow_column(column) for _, column in frame.items()]
        return pa.table(columns, names=list(map(str, frame.columns)))
    return pa.table(frame)


def _arrow_body(frame: Any, context: Record | None) -> Body:
    import pyarrow as pa

    metadata = {"context": to_json(context)} if context else None
    table = arrow_table(frame).combine_chunks().replace_schema_metadata(metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return Body(sink.getvalue().to_pybytes(), "application/vnd.apache.arrow.stream")


def rows_body(rows: Rows, context: Record | None = None) -> Body:
    context = None if context is None else dict(context)  # Such as a frame's row
    if is_frame(rows):
        return _arrow_body(rows, context)
    if isinstance(rows, Mapping):
        return json_body(columns=rows, context=context)
    return json_body(records=rows, context=context)


def as_records(rows: Rows) -> Any:
    if is_frame(rows):
        return arrow_table(rows).to_pylist()
    if isinstance(rows, Mapping):
        columns = msgspec.json.decode(to_json(rows))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return rows


def parquet_bytes(frame: Frame) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(arrow_table(frame), sink)
    return bytes(sink.getvalue())
