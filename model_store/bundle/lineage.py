"""What a version and its ancestors have learned from."""

from datetime import datetime

from model_store.common.data_models import Stored


class SourceFile(Stored):
    name: str
    bytes: int
    sha256: str


class SourceLog(Stored):
    """One log. The figures cover the rows that were new to the lineage."""

    files: list[SourceFile]
    file_count: int
    rows: int
    clicks: float
    # The range of its event times, in epoch seconds
    first_time: float | None = None
    last_time: float | None = None
    # The checks that it failed, and that a person overruled.
    accepted: list[str] = []


class Ancestor(Stored):
    id: str
    version: str  # Its name in the store where it was trained


class Lineage(Stored):
    # The name, where it was trained, of the version whose weights this one went on from.
    parent: str | None = None
    # The parent first. This and `sources` keep only the latest entries.
    ancestors: list[Ancestor] = []
    sources: list[SourceLog] = []  # Oldest first
    # How many logs and rows there have been in all; 0 in a bundle that kept no account.
    logs: int = 0
    rows: int = 0
    # The label that the lineage predicts, which a retrain on joined feedback does not rename.
    outcome: str | None = None
    hashed_columns: list[str]
    # Whether the reserved tenth, by hash, of every log is unlearned.
    reserved: bool
    seen_until: float | None = None
    # The same for each further outcome, whose labels come later
    outcomes_seen_until: dict[str, float] = {}
    # The log in which an outcome's rate last changed. Earlier logs' labels of it are not used.
    outcomes_changed_in: dict[str, int] = {}
    # How many rows the numbers' knots came from.
    knot_rows: int = 0
    # The part of the calibration's shift that allows for how earlier versions missed the next log
    lasting_shift: float = 0.0


class Promotion(Stored):
    """Where a version came from, if not from this store."""

    store: str
    version: str
    time: datetime
