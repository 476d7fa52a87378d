"""The Open Inference Protocol (KServe v2) over HTTP, with a tensor for each raw field."""

from collections.abc import Callable
from importlib.metadata import version as installed_version
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from model_store.common.errors import Malformed, NotFound, UserError, quoted
from model_store.features.requests.tensors import OUTPUT, Inference, TensorPayload
from model_store.features.schema import Schema
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.version_watcher import VersionWatcher
from service.side_threads import aside
from service.telemetry.impression_log import Scored

_HEADER_LENGTH = "Inference-Header-Content-Length"


def _header_length(request: Request, body: bytes) -> int:
    text = request.headers.get(_HEADER_LENGTH, str(len(body)))
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        raise Malformed(f"{_HEADER_LENGTH} is not a number of bytes.")
    return int(text)


def _router() -> APIRouter:
    return APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


def server_routes(any_watcher: Callable[[], VersionWatcher]) -> APIRouter:
    router = _router()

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
        any_watcher().require_served()
        return {"ready": True}

    return router


def _output_names(schema: Schema) -> list[str]:
    return [OUTPUT, *(each.column for each in schema.outcomes)]


def _outputs(scored: Scored, inference: Inference) -> tuple[list[dict[str, Any]], bytes]:
    """Their descriptions, and the data of those that go as binary."""
    scores = scored.columns
    wanted = inference.outputs or dict.fromkeys(scores, inference.wants_binary)
    outputs, raw = [], b""
    for name, as_binary in wanted.items():
        if name in scores:  # A canary that was forced may lack one.
            output: dict[str, Any] = {
                "name": name,
                "datatype": "FP64",
                "shape": [len(scores[name])],
            }
            if as_binary:
                raw += scores[name].astype("<f8").tobytes()
                output["parameters"] = {"binary_data_size": scores[name].nbytes}
            else:
                output["data"] = scores[name].tolist()
            outputs.append(output)
    return outputs, raw


def model_routes(engine: Engine, watcher: VersionWatcher) -> APIRouter:
    """The gateway has chosen the endpoint by the model's name."""
    router = _router()

    def active(request: Request) -> LoadedVersion:
        version = request.path_params.get("version")
        model = watcher.require_served().active
        if version not in (None, model.name, model.name[1:]):
            raise NotFound(f"Version {quoted(version or '')} is not served; {model.name} is.")
        return model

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
        outputs = [
            {"name": each, "datatype": "FP64", "shape": [-1]}
            for each in _output_names(model.schema)
        ]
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
        names = _output_names(active(request).schema)
        body = await request.body()
        payload = TensorPayload.of(body, _header_length(request, body))
        inference = (
            payload.inference if payload.is_quick else await aside(lambda: payload.inference)
        )
        if unknown := [each for each in inference.outputs if each not in names]:
            known = " or ".join(map(repr, names))
            raise UserError(f"There is no output {quoted(unknown[0])}; ask for {known}.")
        scored, _ = await engine.score(payload, allow_canary="version" not in request.path_params)
        outputs, raw = _outputs(scored, inference)
        parameters = {"request_id": scored.request_id}
        if cause := scored.lacking_counters:
            parameters["counters"] = cause
        header = msgspec.json.encode(
            {
                "model_name": name,
                "model_version": scored.version,
                "id": inference.id or scored.request_id,
                "parameters": parameters,
                "outputs": outputs,
            }
        )
        if all("data" in output for output in outputs):
            return Response(header, media_type="application/json")
        return Response(
            header + raw, 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream"
        )

    return router
