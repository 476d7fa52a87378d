"""What a client can do, as steps that do no input or output of their own."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from ctrserve.client.bodies import (
    Body,
    Frame,
    Record,
    Rows,
    as_records,
    json_body,
    parquet_bytes,
    rows_body,
    to_json,
)
from ctrserve.client.calls import Call, Steps, Upload, send
from ctrserve.client.results import (
    EventsReceipt,
    FeedbackReceipt,
    Job,
    Prediction,
    ServiceError,
)

_POLL_SECONDS = 0.5
# A job outlives a restart of the service, so waiting for it does too.
_OUTAGE_SECONDS = 120

File = str | os.PathLike[str] | Frame
Json = dict[str, Any]


def _step(text: object) -> str:
    """Users' text as one step of a path. URL libraries would resolve `.` and `..`."""
    if not str(text):
        raise ValueError("A name or an id cannot be empty.")
    return quote(str(text), safe="").replace(".", "%2E")


def _upload(file: File, on_progress: Callable[[int, int], object] | None) -> Upload:
    source = Path(file) if isinstance(file, str | os.PathLike) else parquet_bytes(file)
    return Upload(source, on_progress)


class Operations:
    def __init__(
        self,
        endpoint: str | None,
        api_key: str | None,
        feedback_key: str | None,
        admin_token: str | None,
        retries: int,
    ) -> None:
        self._own = "" if endpoint is None else f"/endpoints/{_step(endpoint)}"
        self._admin = f"/admin{self._own}"
        self._api_key = api_key or admin_token
        self._feedback_key = feedback_key
        self._admin_token = admin_token
        self._retries = retries

    def _call[Result](
        self,
        result: type[Result],
        method: str,
        path: str,
        key: str | None,
        body: Body | Upload | None = None,
        query: Mapping[str, Any] = {},
        *,
        is_repeatable: bool = True,
        is_slow: bool = False,
    ) -> Steps[Result]:
        headers = {"authorization": f"Bearer {key.strip()}"} if key else {}
        given = {name: value for name, value in query.items() if value is not None}
        call = Call(method, path, headers, b"", given, is_repeatable, is_slow)
        if isinstance(body, Upload):
            call.content = body
            call.headers["content-length"] = str(body.size)
        elif body:
            call.content, call.headers["content-type"] = body
        call.headers["accept"] = "application/json"
        return msgspec.json.decode((yield from send(call, self._retries)), type=result)

    def _as_admin(self, method: str, path: str, *more: Any, **how: Any) -> Steps[Json]:
        return self._call(dict, method, path, self._admin_token, *more, **how)

    def predict(
        self,
        rows: Rows,
        context: Record | None = None,
        *,
        top_k: int | None = None,
        rank_by: str | None = None,
    ) -> Steps[Prediction]:
        """Score records, columns by name, or a pandas, Polars or Arrow table."""
        query = {"top_k": top_k, "rank_by": rank_by}
        body = rows_body(rows, context)
        return self._call(Prediction, "POST", f"{self._own}/predict", self._api_key, body, query)

    def schema(self) -> Steps[Json]:
        """The active version's fields and outcomes, and a request that works."""
        return self._call(dict, "GET", f"{self._own}/schema", self._api_key)

    def feedback(
        self,
        request: Prediction | str,
        *,
        shown: Sequence[int] | None = None,
        clicked: Sequence[int] | None = None,
        fields: Mapping[str, Sequence[Any]] | None = None,
        outcomes: Mapping[str, Sequence[int]] | None = None,
    ) -> Steps[FeedbackReceipt]:
        """Say what became of a request's records, by their positions in it."""
        request_id = request if isinstance(request, str) else request.request_id
        body = json_body(
            request_id=request_id, shown=shown, clicked=clicked, fields=fields, outcomes=outcomes
        )
        return self._call(
            FeedbackReceipt, "POST", f"{self._own}/feedback", self._feedback_key, body
        )

    def events(
        self, rows: Rows, context: Record | None = None, *, wait: bool = False
    ) -> Steps[EventsReceipt]:
        """Feed the counters with rows like the log's. With `wait`, until every worker has them."""
        path, body = f"{self._own}/events", rows_body(rows, context)
        return self._call(
            EventsReceipt, "POST", path, self._feedback_key, body, {"wait": wait}, is_slow=wait
        )

    def put_table(
        self,
        /,
        key: str,
        file: File,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        **options: str,
    ) -> Steps[Json]:
        """Replace or create a table. `options` are `time`, `encoding` and `decimal`."""
        path, body = f"/admin/tables/{_step(key)}", _upload(file, on_progress)
        return self._as_admin("PUT", path, body, options, is_repeatable=False, is_slow=True)

    def update_rows(self, key: str, rows: Rows) -> Steps[Json]:
        """Add rows to a table, or update them."""
        body = json_body(records=as_records(rows))
        return self._as_admin("POST", f"/admin/tables/{_step(key)}", body, is_repeatable=False)

    def get_row(self, key: str, id: str | int) -> Steps[Json]:
        return self._as_admin("GET", f"/admin/tables/{_step(key)}/{_step(id)}")

    def delete_row(self, key: str, id: str | int) -> Steps[Json]:
        return self._as_admin(
            "DELETE", f"/admin/tables/{_step(key)}/{_step(id)}", is_repeatable=False
        )

    def upload(
        self, file: File, *, on_progress: Callable[[int, int], object] | None = None
    ) -> Steps[str]:
        """Store a log, and return its name. `on_progress` gets the bytes sent and in all."""
        body = _upload(file, on_progress)
        found = yield from self._as_admin(
            "POST", "/admin/datasets", body, is_repeatable=False, is_slow=True
        )
        return str(found["dataset"])

    def retrain(
        self,
        /,
        file: File | None = None,
        *,
        wait: bool = True,
        on_upload: Callable[[int, int], object] | None = None,
        on_progress: Callable[[Job], object] | None = None,
        **settings: Any,
    ) -> Steps[Job]:
        """Upload a log and retrain on it. `settings` are those of /admin/retrain, such as
        `feedback=True` in place of a file."""
        if file is not None:
            yield from self.models()  # A wrong endpoint or token must not cost an upload.
            settings["dataset"] = yield from self.upload(file, on_progress=on_upload)
            if isinstance(file, str | os.PathLike):
                settings.setdefault("log_name", Path(file).name)
        body = Body(to_json(settings), "application/json")
        path = f"{self._admin}/retrain"
        job = yield from self._call(Job, "POST", path, self._admin_token, body, is_repeatable=False)
        return (yield from self.wait_for(job.job_id, on_progress=on_progress)) if wait else job

    def job(self, job_id: str) -> Steps[Job]:
        return self._call(Job, "GET", f"{self._admin}/jobs/{_step(job_id)}", self._admin_token)

    def wait_for(
        self, job_id: str, *, on_progress: Callable[[Job], object] | None = None
    ) -> Steps[Job]:
        """Until the job has ended. `on_progress` gets it each time that it has changed."""
        last = None
        answered = time.monotonic()
        while not last or last.is_open:
            yield _POLL_SECONDS if last else 0.0
            try:
                job = yield from self.job(job_id)
            except ServiceError as error:
                is_passing = error.status is None or error.status >= 500
                if not is_passing or time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise
                yield _POLL_SECONDS
                continue
            if on_progress and job != last:
                on_progress(job)
            last, answered = job, time.monotonic()
        return last

    def models(self) -> Steps[Json]:
        """The versions, and which of them serve."""
        return self._as_admin("GET", f"{self._admin}/models")

    def activate(
        self, version: str, *, force: bool = False, expect_active: str | None = None
    ) -> Steps[Json]:
        """Returns once every worker serves the version."""
        path = f"{self._admin}/models/{_step(version)}/activate"
        body = json_body(force=force, expect_active=expect_active)
        return self._as_admin("POST", path, body, is_repeatable=False, is_slow=True)

    def rollback(self, *, to: str | None = None, expect_active: str | None = None) -> Steps[Json]:
        body = json_body(to=to, expect_active=expect_active)
        return self._as_admin(
            "POST", f"{self._admin}/rollback", body, is_repeatable=False, is_slow=True
        )

    def endpoints(self) -> Steps[list[Json]]:
        return list((yield from self._as_admin("GET", "/admin/endpoints"))["endpoints"])

    def create_endpoint(self, name: str) -> Steps[Json]:
        return self._as_admin("PUT", f"/admin/endpoints/{_step(name)}", is_slow=True)

    def delete_endpoint(self, name: str, *, force: bool = False) -> Steps[Json]:
        path = f"/admin/endpoints/{_step(name)}"
        return self._as_admin(
            "DELETE", path, None, {"force": force}, is_repeatable=False, is_slow=True
        )
