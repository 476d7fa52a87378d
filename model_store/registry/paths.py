"""Where everything lies in a store. No other module spells a path in it."""

from pathlib import Path
from typing import NamedTuple

# Feedback is filed by its request's time, so that a join reads only what can match.
FEEDBACK_FOLDER_SECONDS = 60
OUTCOME_FOLDER_SECONDS = 3600


class Span(NamedTuple):
    """What a log file's name says: one worker's requests between two times, in epoch seconds."""

    first: float
    last: float
    writer: str

    @classmethod
    def of(cls, path: Path) -> "Span":
        first_ms, last_ms, writer = path.stem.split("-")
        return cls(int(first_ms) / 1000, int(last_ms) / 1000, writer)

    @property
    def name(self) -> str:
        return f"{round(self.first * 1000):013}-{round(self.last * 1000):013}-{self.writer}"


def counters_in(history: Path) -> Path:
    return history / "counters"


def created(folder: Path) -> Path:
    """A store's folders are made when they are first written to."""
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class StorePaths:
    """One endpoint's. The default one lies at the top, beside what all of them share."""

    def __init__(self, shared: Path, endpoint_folder: str | None = None) -> None:
        self.shared = shared = shared.absolute()
        self.endpoints = shared / "endpoints"
        self.default_name = shared / "name"
        self.admin_token = shared / "admin-token"
        self.feedback_key = shared / "feedback-key"
        self.datasets = shared / "datasets"
        self.memory = shared / "memory"
        self.window = shared / "log" / "window.json"

        self.root = root = self.endpoints / endpoint_folder if endpoint_folder else shared
        self.endpoint = endpoint_folder and endpoint_folder.partition(".")[0]
        # A named endpoint exists for as long as this file does.
        self.marker = root / "endpoint"
        self.counters = root / "memory" / "counters"
        self.state = root / "state.json"
        self.state_copy = root / "state-copy.json"
        self.schedule = root / "schedule.json"
        self.live_accuracy = root / "live-accuracy.json"
        self.audit = root / "audit.jsonl"
        self.older_audit = root / "audit.1.jsonl"
        self.versions = root / "versions"
        self.histories = root / "history"
        self.suspects = root / "suspects"
        self.jobs = root / "jobs"
        self.workers = root / "workers"
        self.locks = root / "locks"
        self.work = root / "work"
        self.damaged = root / "damaged"
        self.log = root / "log"
        self.fed = self.log / "fed.json"
        # Shared while a file of requests is appended to, so that it can be rewritten
        self.append_lock = self.log / "append.lock"
        self.writers = self.log / "writers"
        self.requests = self.log / "requests"
        self.closing = self.log / "closing"
        self.closed = self.log / "closed"
        self.feedback = self.log / "feedback"
        self.joined = self.log / "joined"
        self.outcomes = self.log / "outcomes"

    def version(self, name: str) -> Path:
        return self.versions / name

    def dataset(self, name: str) -> Path:
        return self.datasets / name

    def history(self, bundle_id: str) -> Path:
        return self.histories / bundle_id

    def suspect(self, job_id: str) -> Path:
        return self.suspects / f"{job_id}.npz"

    def suspect_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.suspects.glob("*.npz"))

    def lock(self, name: str) -> Path:
        return self.locks / name

    def damaged_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.damaged.glob("*"))

    def partial_files(self) -> list[Path]:
        """Files that `replacing` is writing, or that it left when its process was killed."""
        folders = ("", "*/", f"{self.joined.relative_to(self.root)}/")
        return [path for folder in folders for path in self.root.glob(f"{folder}.*.partial")]

    # Jobs

    def job(self, job_id: str) -> Path:
        return self.jobs / job_id

    def job_record(self, job_id: str) -> Path:
        return self.job(job_id) / "job.json"

    def job_log(self, job_id: str) -> Path:
        return self.job(job_id) / "log.txt"

    def job_lease(self, job_id: str) -> Path:
        """Locked for as long as a worker runs the job."""
        return self.job(job_id) / "lease"

    # Serving workers and workspaces, each with a lock that its living owner holds

    def heartbeat(self, worker: str) -> Path:
        return self.workers / f"{worker}.json"

    def worker_lock(self, worker: str) -> Path:
        return self.workers / f"{worker}.lock"

    def worker_names(self) -> list[str]:
        return sorted(path.stem for path in self.workers.glob("*.lock"))

    def workspace(self, name: str) -> Path:
        return self.work / name

    def workspace_lock(self, name: str) -> Path:
        return self.work / f"{name}.lock"

    def workspace_names(self) -> list[str]:
        return [path.stem for path in self.work.glob("*.lock")]

    # The impression log

    def create_log(self) -> None:
        """Only the owner may read it, since it holds users' features."""
        self.log.mkdir(mode=0o700, parents=True, exist_ok=True)
        stages = self.requests, self.closing, self.closed
        for folder in (*stages, self.writers, self.feedback, self.joined, self.outcomes):
            folder.mkdir(exist_ok=True)

    def requests_file(self, span: Span) -> Path:
        return self.requests / f"{span.name}.arrows"

    def requests_files(self) -> list[Path]:
        """Those that still take feedback, oldest first."""
        return sorted(self.requests.glob("*.arrows"))

    def closing_file(self, span: Span) -> Path:
        return self.closing / f"{span.name}.arrows"

    def closing_files(self) -> list[Path]:
        """Those that take no more feedback, and have not been joined."""
        return sorted(self.closing.glob("*.arrows"))

    def unjoined_files(self) -> list[Path]:
        return [*self.requests_files(), *self.closing_files()]

    def closed_file(self, span: Span) -> Path:
        return self.closed / f"{span.name}.arrows"

    def closed_files(self) -> list[Path]:
        """Those that have been joined, oldest first."""
        return sorted(self.closed.glob("*.arrows"))

    def open_files(self) -> list[Path]:
        """The requests and the feedback that wait to be joined."""
        return [*self.unjoined_files(), *self.feedback.glob("*/*")]

    def ledger(self, writer: str) -> Path:
        return self.writers / writer

    def joined_file(self, span: Span) -> Path:
        return self.joined / f"{span.name}.parquet"

    def joined_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.joined.glob("*.parquet"))

    def feedback_folder(self, request_time: float) -> Path:
        return self.feedback / str(int(request_time // FEEDBACK_FOLDER_SECONDS))

    def feedback_folders(self) -> dict[Path, float]:
        """Each folder, and the time of the first request that it can concern."""
        folders = self.feedback.glob("[0-9]*")
        return {folder: int(folder.name) * FEEDBACK_FOLDER_SECONDS for folder in folders}

    def feedback_file(self, request_time: float, writer: str) -> Path:
        return self.feedback_folder(request_time) / f"{writer}.jsonl"

    def feedback_files(self, span: Span) -> list[Path]:
        """The files that can hold feedback on these requests."""
        moments = [*range(int(span.first), int(span.last), FEEDBACK_FOLDER_SECONDS), span.last]
        folders = {self.feedback_folder(moment) for moment in moments}
        return [path for folder in folders for path in folder.glob("*.jsonl")]

    def outcomes_folder(self, request_time: float) -> Path:
        return self.outcomes / str(int(request_time // OUTCOME_FOLDER_SECONDS))

    def outcomes_folders(self) -> dict[Path, float]:
        """As `feedback_folders`, and oldest first."""
        folders = sorted(self.outcomes.glob("[0-9]*"), key=lambda folder: int(folder.name))
        return {folder: int(folder.name) * OUTCOME_FOLDER_SECONDS for folder in folders}

    def outcomes_file(self, request_time: float, writer: str) -> Path:
        return self.outcomes_folder(request_time) / f"{writer}.jsonl"
