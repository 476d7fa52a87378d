"""A file's rows through the encoder, with errors that name the line."""

from dataclasses import replace

import pyarrow as pa

from model_store.common.errors import quoted
from model_store.features.cells.values import LEFT_OUT, NOT_A_NUMBER
from model_store.features.encoder import Encoded, Encoder, describe_problem, first_problem
from training.readers.batch import Batch


def encode_batch(encoder: Encoder, batch: Batch, *, as_served: bool = False) -> Encoded:
    """With `as_served`, training-only fields take their serving value, as in a request."""
    fields = encoder.schema.fields
    cells = batch.cells([field.name for field in fields])
    for column, field in enumerate(fields):
        if field.serving_value is None:
            if not (encoder.schema.may_be_left_out(field) or batch.ragged):
                batch.require(field.name)
        elif as_served:
            cells.starts[:, column] = -LEFT_OUT
    encoded = encoder.encode(cells)
    if not batch.lenient and (problem := first_problem(encoded.status)):
        row, column = problem
        status = encoded.status[row, column]
        message = describe_problem(fields[column].name, status, cells.text(row, column))
        if key := fields[column].table:
            name = quoted(batch.cells([key]).text(row, 0))
            message += f". Unless this file has the column, it is from the row of {key} {name}"
        if status == NOT_A_NUMBER:
            message += ". Write numbers plainly, as in 1234.5, or train the column as a category"
        raise batch.error(row, message)
    return encoded


def encode_with_gaps(encoder: Encoder, batch: Batch) -> Encoded:
    """As `encode_batch`, but a field whose column the log lacks is missing."""
    table = batch.table
    for field in encoder.schema.request_fields:
        if not batch.has(field.name):
            table = table.append_column(field.name, pa.repeat("", len(batch)))
    return encode_batch(encoder, replace(batch, table=table))
