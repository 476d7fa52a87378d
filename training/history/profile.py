"""A few figures about a log, by which later logs are judged."""

from model_store.common.data_models import Stored


class FieldProfile(Stored):
    """Shares of the log's rows, as a version that had not seen the log encoded them."""

    missing: float
    unseen: float | None = None
    # In the fullest of the field's buckets
    commonest: float | None = None
    # The values' mean place among the training rows' values, from 0 to 1
    rank: float | None = None


class Profile(Stored):
    """A lineage's first log has only the figures before `rows`."""

    click_rate: float
    # How much more often clicked rows are copies of another than unclicked rows are
    repeated_clicks: float = 0.0
    copied_rows: float = 0.0
    heaviest_row: float = 0.0
    # The share of the log's distinct times at which something was clicked
    clicked_moments: float | None = None
    rows: int | None = None
    seconds: float | None = None  # From its first event to its last
    # The observed click rate less the predicted one, in logits
    surprise: float | None = None
    # The same without the version's `lasting_shift`, if that version was a warm start
    bias: float | None = None
    # How surely clicks fall short in its worst stretch of time, as the logarithm of a ratio
    shortfall: float | None = None
    # What the version reached on it, and what the click rates of its own values did
    auc: float | None = None
    own_auc: float | None = None
    fields: dict[str, FieldProfile] = {}
