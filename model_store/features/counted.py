"""What a counted field measures, and how a model's counters are fed."""

from collections.abc import Collection
from typing import NamedTuple

from model_store.common.data_models import Stored
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name

# In seconds. Stored counters have a sum for each, so these never change.
HALF_LIVES = {"15m": 900, "2h": 7200, "1d": 86_400, "7d": 604_800}
DECAYING = ("shown", "clicked", "rate")
SINCE_FIRST, SINCE_LAST, RECENT_CLICKS = "since_first", "since_last", "recent_clicks"
NUMBER_STATISTICS = [
    *(f"{kind}_{half_life}" for kind in DECAYING for half_life in HALF_LIVES),
    SINCE_FIRST,
    SINCE_LAST,
]
STATISTICS = [*NUMBER_STATISTICS, RECENT_CLICKS]
LISTED_CLICKS = 20


class Counter(NamedTuple):
    """Sums for each value of one field or a pair, or each user's list of clicked items."""

    by: tuple[str, ...]  # Folded names
    is_list: bool = False


class Counted(Stored):
    statistic: str
    by: list[str]

    @property
    def name(self) -> str:
        return f"{self.statistic}({'*'.join(self.by)})"

    @property
    def counter(self) -> Counter:
        return Counter(tuple(map(fold_name, self.by)), self.statistic == RECENT_CLICKS)

    @classmethod
    def named(cls, name: str, categories: Collection[str]) -> "Counted":
        """From a name such as `rate_2h(user_id*brand)`."""
        statistic, _, rest = fold_name(name).partition("(")
        if not is_counted_name(name):
            raise UserError(
                f"{quoted(name)} in `live` is not of the form rate_2h(item_id) or "
                f"shown_1d(user_id*brand). The statistics are: {', '.join(STATISTICS)}."
            )
        spellings = {fold_name(each): each for each in categories}
        by = [rest[:-1]] if rest[:-1] in spellings else list(map(fold_name, rest[:-1].split("*")))
        if unknown := [each for each in by if each not in spellings]:
            raise UserError(
                f"{quoted(name)} in `live` names {quoted(unknown[0])}, which is no category field."
            )
        if len(by) > 2 or (statistic == RECENT_CLICKS and len(by) < 2):
            raise UserError(
                f"{quoted(name)} in `live`: a counter goes by one field or two, and "
                f"{RECENT_CLICKS} by the user and then the item."
            )
        return cls(statistic=statistic, by=[spellings[each] for each in by])


def is_counted_name(name: str) -> bool:
    statistic, _, rest = fold_name(name).partition("(")
    return statistic in STATISTICS and rest.endswith(")")


class Live(Stored):
    """What a version with counters knows of their feed."""

    label: str
    impressions: str | None = None
    # A row sees only events that are at least this many seconds older.
    delay: float
    # With no event for this many seconds, the feed has stopped.
    longest_gap: float
    # Whether equal rows are different impressions, as where times are coarse
    repeats: bool = False
