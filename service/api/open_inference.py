"""The Open Inference Protocol (KServe v2) over HTTP, with a tensor for each raw field."""

from importlib.metadata import version as installed_version
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from model_store.common.errors import Malformed, NotFound, quoted
from model_store.features.requests.tensors import OUTPUT, TensorPayload
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings

_HEADER_LENGTH = "Inference-Header-Content-Length"


def _header_length(request: Request, body: bytes) -> int:
    text = request.headers.get(_HEADER_LENGTH, str(len(body)))
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        raise Malformed(f"{_HEADER_LENGTH} is not a number of bytes.")
    return int(text)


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
            for field in model.schema.sent_fields
        ]
        outputs = [{"name": OUTPUT, "datatype": "FP64", "shape": [-1]}]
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
        active(request)
        body = await request.body()
        payload = TensorPayload.of(body, _header_length(request, body))
        scored, _ = await engine.score(payload, allow_canary="version" not in request.path_params)
        as_binary = payload.inference.wants_binary
        raw = scored.probabilities.astype("<f8").tobytes() if as_binary else b""
        output: dict[str, Any] = {
            "name": OUTPUT,
            "datatype": "FP64",
            "shape": [len(scored.probabilities)],
        }
        output |= (
            {"parameters": {"binary_data_size": len(raw)}}
            if as_binary
            else {"data": scored.probabilities.tolist()}
        )
        parameters = {"request_id": scored.request_id}
        if cause := scored.lacking_counters:
            parameters["counters"] = cause
        header = msgspec.json.encode(
            {
                "model_name": name,
                "model_version": scored.version,
                "id": payload.inference.id or scored.request_id,
                "parameters": parameters,
                "outputs": [output],
            }
        )
        if not as_binary:
            return Response(header, media_type="application/json")
        return Response(
            header + raw, 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream"
        )

    return router
