"""The two clients, which differ only in how they wait."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Self

import httpx

from ctrserve.client.calls import Call, Steps, Upload
from ctrserve.client.operations import Operations

_SLOW_SECONDS = 3600

type Operation[**Arguments, Result] = Callable[Concatenate[Operations, Arguments], Steps[Result]]


class _Base[Http: (httpx.Client, httpx.AsyncClient)]:
    _http_type: type[Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        endpoint: str | None = None,
        api_key: str | None = None,
        feedback_key: str | None = None,
        admin_token: str | None = None,
        timeout: float = 10.0,
        retries: int = 3,
        **httpx_options: Any,
    ) -> None:
        """`httpx_options` go to httpx's client, as `verify` or `transport` might."""
        url = url if "://" in url else f"http://{url}"
        self._operations = Operations(endpoint, api_key, feedback_key, admin_token, retries)
        self._timeout = timeout
        self._http: Http = self._http_type(base_url=url, timeout=timeout, **httpx_options)

    def _request(self, call: Call, content: Any) -> httpx.Request:
        timeout = httpx.Timeout(
            self._timeout, read=_SLOW_SECONDS if call.is_slow else self._timeout
        )
        return self._http.build_request(
            call.method,
            call.path,
            content=content,
            params=call.query,
            headers=call.headers,
            timeout=timeout,
        )


def _blocking[**Arguments, Result](
    operation: Operation[Arguments, Result],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(operation)
    def run(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        steps = operation(self._operations, *args, **kwargs)
        answer = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as end:
                result: Result = end.value
                return result
            answer = self._take(step)

    return run


def _awaitable[**Arguments, Result](
    operation: Operation[Arguments, Result],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    @wraps(operation)
    async def run(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        steps = operation(self._operations, *args, **kwargs)
        answer = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as end:
                result: Result = end.value
                return result
            answer = await self._take(step)

    return run


class Client(_Base[httpx.Client]):
    """Any number of threads may share one."""

    _http_type = httpx.Client

    def _take(self, step: Call | float) -> Any:
        if not isinstance(step, Call):
            return time.sleep(step)
        content = step.content.chunks() if isinstance(step.content, Upload) else step.content
        try:
            return self._http.send(self._request(step, content))
        except httpx.TransportError as error:
            return error

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    predict = _blocking(Operations.predict)
    schema = _blocking(Operations.schema)
    feedback = _blocking(Operations.feedback)
    events = _blocking(Operations.events)
    put_table = _blocking(Operations.put_table)
    update_rows = _blocking(Operations.update_rows)
    get_row = _blocking(Operations.get_row)
    delete_row = _blocking(Operations.delete_row)
    upload = _blocking(Operations.upload)
    retrain = _blocking(Operations.retrain)
    job = _blocking(Operations.job)
    wait_for = _blocking(Operations.wait_for)
    models = _blocking(Operations.models)
    activate = _blocking(Operations.activate)
    rollback = _blocking(Operations.rollback)
    endpoints = _blocking(Operations.endpoints)
    create_endpoint = _blocking(Operations.create_endpoint)
    delete_endpoint = _blocking(Operations.delete_endpoint)


class AsyncClient(_Base[httpx.AsyncClient]):
    """For asyncio."""

    _http_type = httpx.AsyncClient

    async def _take(self, step: Call | float) -> Any:
        if not isinstance(step, Call):
            return await asyncio.sleep(step)
        content = step.content.async_chunks() if isinstance(step.content, Upload) else step.content
        try:
            return await self._http.send(self._request(step, content))
        except httpx.TransportError as error:
            return error

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    predict = _awaitable(Operations.predict)
    schema = _awaitable(Operations.schema)
    feedback = _awaitable(Operations.feedback)
    events = _awaitable(Operations.events)
    put_table = _awaitable(Operations.put_table)
    update_rows = _awaitable(Operations.update_rows)
    get_row = _awaitable(Operations.get_row)
    delete_row = _awaitable(Operations.delete_row)
    upload = _awaitable(Operations.upload)
    retrain = _awaitable(Operations.retrain)
    job = _awaitable(Operations.job)
    wait_for = _awaitable(Operations.wait_for)
    models = _awaitable(Operations.models)
    activate = _awaitable(Operations.activate)
    rollback = _awaitable(Operations.rollback)
    endpoints = _awaitable(Operations.endpoints)
    create_endpoint = _awaitable(Operations.create_endpoint)
    delete_endpoint = _awaitable(Operations.delete_endpoint)
