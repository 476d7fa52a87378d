"""The Open Inference Protocol (KServe v2) over HTTP, with a tensor for each raw field."""

import zlib
from importlib.metadata import version as installed_version
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from model_store.common.errors import Malformed, NotFound, TooLarge, UserError, quoted
from service.payloads.json import JsonPayload
from service.payloads.tensors import Inference, to_json_request
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.version_watcher import VersionWatcher
from service.settings import MEGABYTE, Settings

_HEADER_LENGTH = "Inference-Header-Content-Length"
_OUTPUT = "probability"


async def _read(request: Request, limit: int) -> tuple[Inference, memoryview]:
    body = await request.body()
    try:
        if request.headers.get("content-encoding") in ("gzip", "deflate"):
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
            if len(body) > limit:
                raise TooLarge(f"Unpacked, the body is larger than the limit of {limit} bytes.")
        length = int(request.headers.get(_HEADER_LENGTH, len(body)))
        return msgspec.json.decode(body[:length], type=Inference), memoryview(body)[length:]
    except (ValueError, RecursionError, zlib.error) as error:
        raise Malformed(f"Not an inference request: {str(error)[:200]}.") from None


def routes(engine: Engine, watcher: VersionWatcher, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    def active(request: Request) -> LoadedVersion:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != settings.name:
            raise NotFound(f"There is no model {quoted(name)}; this one is {settings.name!r}.")
        model = watcher.require_served().active
        if version not in (None, model.name, model.name[1:]):
            raise NotFound(f"Version {quoted(version or '')} is not served; {model.name} is.")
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
        watcher.require_served()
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
        inputs = [
            {
                "name": field.name,
                "datatype": field.tensor_datatype,
                "shape": field.tensor_shape,
            }
            for field in model.schema.request_fields
        ]
        outputs = [{"name": _OUTPUT, "datatype": "FP64", "shape": [-1]}]
        return {
            "name": name,
            "versions": [model.name],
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
        body = to_json_request(inference, binary, active(request).schema, settings.max_records)
        scored, _ = await engine.score(
            JsonPayload(body), allow_canary="version" not in request.path_params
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
