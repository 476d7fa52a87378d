"""The Open Inference Protocol (KServe v2) over HTTP, with a tensor for each raw field."""

import math
import struct
import zlib
from importlib.metadata import version as installed_version
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from model_store.common.errors import Malformed, NotFound, TooLarge, UserError, quoted
from model_store.features.requests import MAX_KEYS, check_count
from model_store.features.schema import Field, fold_name
from service.payloads.json import JsonPayload
from service.scoring.engine import Engine
from service.scoring.loaded_version import Model
from service.settings import MEGABYTE

_HEADER_LENGTH = "Inference-Header-Content-Length"
_OUTPUT = "probability"
_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{sign}INT{8 * size}": f"<{'u' if sign else 'i'}{size}"
    for sign in ("", "U")
    for size in (1, 2, 4, 8)
}
_DECLARED = {"number": "FP64", "boolean": "BOOL", "vector": "FP64"}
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


class _Inference(msgspec.Struct):
    inputs: Annotated[list[_Input], msgspec.Meta(min_length=1, max_length=MAX_KEYS)]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


def _unpack(tensor: _Input, raw: memoryview) -> list[Any]:
    if tensor.datatype != "BYTES":
        return list(np.frombuffer(raw, _DTYPES[tensor.datatype]).tolist())
    texts, position = [], 0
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
        if (
            field
            and field.type in ("category", "hashed", "list", "time")
            and (np.spacing(np.abs(narrow)) > 1).any()
        ):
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


def _to_request(inference: _Inference, binary: memoryview, model: Model, max_records: int) -> bytes:
    """The same request for /predict. A tensor of one row among longer ones is context."""
    records = max(tensor.shape[0] for tensor in inference.inputs)
    check_count(records, max_records)
    fields = {fold_name(field.name): field for field in model.schema.fields}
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


async def _read(request: Request, limit: int) -> tuple[_Inference, memoryview]:
    body = await request.body()
    try:
        if request.headers.get("content-encoding") in ("gzip", "deflate"):
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
            if len(body) > limit:
                raise TooLarge(f"Unpacked, the body is larger than the limit of {limit} bytes.")
        length = int(request.headers.get(_HEADER_LENGTH, len(body)))
        return msgspec.json.decode(body[:length], type=_Inference), memoryview(body)[length:]
    except (ValueError, RecursionError, zlib.error) as error:
        raise Malformed(f"Not an inference request: {str(error)[:200]}.") from None


def routes(engine: Engine) -> APIRouter:
    router, settings = APIRouter(prefix="/v2", tags=["Open Inference Protocol"]), engine.settings

    def active(request: Request) -> Model:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != settings.name:
            raise NotFound(f"There is no model {quoted(name)}; this one is {settings.name!r}.")
        model = engine.follower.ready_routes().active
        if version not in (None, model.version, model.version[1:]):
            raise NotFound(f"Version {quoted(version or '')} is not served; {model.version} is.")
        return model

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        return {
            "name": "ctrserve",
            "version": installed_version("ctrserve"),
            "extensions": ["binary_tensor_data"],
        }

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        engine.follower.ready_routes()
        return {"ready": True}

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        active(request)
        return {"name": name, "ready": True}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}", include_in_schema=False)
    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        model = active(request)
        widths = {"list": -1, "vector": None}
        inputs = [
            {
                "name": field.name,
                "datatype": _DECLARED.get(field.type, "BYTES"),
                "shape": [-1, widths[field.type] or field.length] if field.type in widths else [-1],
            }
            for field in model.schema.request_fields
        ]
        outputs = [{"name": _OUTPUT, "datatype": "FP64", "shape": [-1]}]
        return {
            "name": name,
            "versions": [model.version],
            "platform": "ctrserve",
            "inputs": inputs,
            "outputs": outputs,
        }

    @router.post("/models/{name}/infer")
    @router.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def infer(name: str, request: Request) -> Response:
        engine.admit()
        inference, binary = await _read(request, int(settings.max_body_mb * MEGABYTE))
        as_binary = bool(inference.parameters and inference.parameters.binary_data_output)
        for wanted in inference.outputs or ():
            if wanted.name != _OUTPUT:
                raise UserError(f"There is no output {quoted(wanted.name)}; ask for {_OUTPUT!r}.")
            if wanted.parameters and wanted.parameters.binary_data is not None:
                as_binary = wanted.parameters.binary_data
        body = _to_request(inference, binary, active(request), settings.max_records)
        scored, _ = await engine.score(
            JsonPayload(body), canary="version" not in request.path_params
        )
        raw = scored.probabilities.astype("<f8").tobytes() if as_binary else b""
        output: dict[str, Any] = {
            "name": _OUTPUT,
            "datatype": "FP64",
            "shape": [len(scored.probabilities)],
        }
        output |= (
            {"parameters": {"binary_data_size": len(raw)}}
            if as_binary
            else {"data": scored.probabilities.tolist()}
        )
        header = msgspec.json.encode(
            {
                "model_name": name,
                "model_version": scored.version,
                "id": inference.id or scored.request_id,
                "parameters": {"request_id": scored.request_id},
                "outputs": [output],
            }
        )
        if not as_binary:
            return Response(header, media_type="application/json")
        return Response(
            header + raw, 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream"
        )

    return router
