"""Whether a log is like those before it, allowing for how much they differed among themselves."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.errors import quoted
from model_store.common.text import format_time
from model_store.registry.jobs import Finding
from model_store.scoring.scorer import Scorer, sigmoid
from training.common.metrics import MAD_TO_DEVIATION, logit, losses
from training.evaluate.profiling import Measured, profile_training_rows
from training.history.profile import FieldProfile, Profile

# With fewer earlier logs their variation is unknown, so only a gross change counts.
_ENOUGH_LOGS = 3
_SIGNIFICANT = 3.5  # Standard errors
# A share that falls this many times over has vanished, however small it was.
_VANISHED = 50
_REPEATED_CLICKS = 0.25
_COPIED_ROWS = 0.05
_HEAVIEST_ROW = 0.1
_SHORTFALL = 0.3
_EVERY_VIEW = 0.98
_FEWER_VIEWS = 0.8
_VOLUME_FACTOR = 8
_BRIEF_SECONDS = 12 * 3600


class _Margin(NamedTuple):
    """How far beyond its usual range a figure must lie, at the least."""

    settled: float
    at_first: float


_CLICK_RATE = _Margin(0.22, 0.42)  # In logits
_MISSING = _Margin(0.2, 0.35)
_UNSEEN = _Margin(0.3, 1.0)  # One log does not show whether its ids last a day or a year.
_COMMONEST = _Margin(0.4, 0.55)
_RANK = _Margin(0.3, 0.38)


class _Usual:
    """One figure in the earlier logs."""

    def __init__(self, values: Iterable[float | None]) -> None:
        self.values = np.array([value for value in values if value is not None])

    def __bool__(self) -> bool:
        return len(self.values) > 0

    @property
    def middle(self) -> float:
        return float(np.median(self.values))

    def margin(self, least: _Margin) -> float:
        if len(self.values) < _ENOUGH_LOGS:
            return least.at_first
        # A standard deviation that one accepted change does not widen.
        spread = MAD_TO_DEVIATION * float(np.median(np.abs(self.values - self.middle)))
        return max(least.settled, 2 * spread)

    def excess(self, value: float) -> float:
        """How far above their range it lies; negative if below."""
        return value - float(np.clip(value, self.values.min(), self.values.max()))


def _check_click_rate(now: Measured, earlier: list[Profile], version: str) -> Iterator[Finding]:
    """A rate that the version foresaw comes from another mix of traffic, and is no fault."""
    observed, surprise = logit(now.profile.click_rate), now.profile.surprise or 0.0
    predicted = float(sigmoid(np.array([observed - surprise]))[0])
    rates = _Usual(logit(each.click_rate) for each in earlier)
    usual = float(sigmoid(np.array([rates.middle]))[0]) if rates else predicted
    chance = _SIGNIFICANT / (now.effective_rows * usual * (1 - usual)) ** 0.5
    surprises = _Usual(each.surprise for each in earlier)
    if abs(surprise) <= np.hypot(surprises.margin(_CLICK_RATE), chance):
        return
    # For a handful of rows, whose rate is often 0 or 1, only the likelihood is a guide.
    seen = sigmoid(np.array([observed]))
    gained = losses(np.array([predicted]), seen) - losses(seen, seen)
    if 2 * now.effective_rows * gained[0] <= _SIGNIFICANT**2:
        return
    if rates and rates.excess(observed) * np.sign(surprise) <= _CLICK_RATE.settled:
        return
    moved = "rose" if surprise > 0 else "fell"
    yield Finding(
        check="click_rate",
        message=f"the click rate {moved} from {usual:.2%} to {now.profile.click_rate:.2%}, where "
        f"{version} expected {predicted:.2%}",
    )


def _check_repeats(now: Measured, earlier: list[Profile]) -> Iterator[Finding]:
    """Where the click rate varies much from day to day, this still finds clicks logged twice."""
    profile = now.profile
    usual_clicks = max([0.0, *(each.repeated_clicks for each in earlier)])
    usual_rows = max([0.0, *(each.copied_rows for each in earlier)])
    if profile.repeated_clicks > usual_clicks + _REPEATED_CLICKS:
        yield Finding(
            check="click_rate",
            message=f"{profile.repeated_clicks:.0%} of its clicks are copies, as when clicks are "
            "logged twice",
        )
    elif profile.copied_rows > 1.5 * usual_rows + _COPIED_ROWS:
        yield Finding(
            check="copies",
            message=f"at least {profile.copied_rows:.0%} of its rows are copies, as when a file is "
            "included twice",
        )


def _check_heaviest(now: Profile, earlier: list[Profile]) -> Iterator[Finding]:
    usual = max([0.0, *(each.heaviest_row for each in earlier)])
    if now.heaviest_row > max(_HEAVIEST_ROW, 4 * usual):
        yield Finding(
            check="outlier",
            message=f"one row holds {now.heaviest_row:.0%} of its clicks or impressions, as a "
            "bot's would",
        )


def _check_stretches(now: Measured, earlier: list[Profile]) -> Iterator[Finding]:
    usual = max([0.0, *(each.shortfall or 0 for each in earlier)])
    if (worst := now.worst_stretch) and worst.shortfall > usual + _SHORTFALL:
        yield Finding(
            check="click_rate",
            message=f"from {format_time(worst.first_time)} to {format_time(worst.last_time)} it "
            f"has only {worst.ratio:.0%} of the clicks that the rest of it suggests",
        )


def _check_views(now: Measured, earlier: list[Profile]) -> Iterator[Finding]:
    """Many logs keep only page views that got a click. There, lost clicks show at any rate."""
    usual = _Usual(each.clicked_moments for each in earlier)
    share = now.profile.clicked_moments
    if usual and share is not None and usual.values.min() >= _EVERY_VIEW and share < _FEWER_VIEWS:
        yield Finding(
            check="click_rate",
            message=f"only {share:.0%} of its page views (rows of one time) have a click, against "
            f"{usual.middle:.0%} before, as when clicks are lost",
        )


def _check_signal(now: Measured, earlier: list[Profile], bundle: Bundle) -> Iterator[Finding]:
    """If tastes have changed, the version fails too, but the log still has patterns of its own."""
    profile, chance = now.profile, _SIGNIFICANT * now.auc_error
    valid = bundle.manifest.metrics["valid"]
    least_valid = (valid.get("auc_interval") or [valid["auc"]])[0]
    usual = _Usual(each.auc for each in earlier) or _Usual([least_valid])
    if profile.auc is None or profile.own_auc is None or not usual:
        return
    # Each as its lead over a guess. A smaller log shows less of its own patterns.
    lead, usual_lead, own_lead = profile.auc - 0.5, usual.middle - 0.5, profile.own_auc - 0.5
    own_leads = _Usual(
        (each.own_auc - 0.5) * min((profile.rows or 1) / (each.rows or 1), 1) ** 0.5
        for each in earlier
        if each.own_auc is not None
    )
    usual_own_lead = own_leads.middle if own_leads else 0.0
    has_fallen = lead < 0.7 * usual_lead and own_lead < max(0.6 * usual_own_lead, chance)
    if has_fallen and max(usual_lead - lead, usual_own_lead - own_lead) > chance:
        yield Finding(
            check="signal",
            message=f"the labels look shuffled or misaligned: {bundle.version}'s AUC is "
            f"{profile.auc:.2f} against its usual {usual.middle:.2f}, and no field explains the "
            "clicks in its place",
        )


def _check_field(
    name: str, now: FieldProfile, earlier: list[FieldProfile], rows: int
) -> Finding | None:
    chance = _SIGNIFICANT / 2 / rows**0.5

    def has_risen(share: float, usual: _Usual, least: _Margin) -> bool:
        return bool(usual) and usual.excess(share) > usual.margin(least) + chance

    def has_vanished(share: float, usual: _Usual) -> bool:
        fewest = usual.values.min() if usual else 0.0
        return bool(fewest * rows >= _VANISHED and share < fewest / _VANISHED)

    def finding(check: str, message: str) -> Finding:
        return Finding(check=check, field=name, message=f"{quoted(name)} {message}")

    missing = _Usual(each.missing for each in earlier)
    present = _Usual(1 - each.missing for each in earlier)
    if has_risen(now.missing, missing, _MISSING) or has_vanished(1 - now.missing, present):
        return finding(
            "missing", f"is empty in {now.missing:.0%} of rows, against {missing.middle:.0%} before"
        )
    if now.unseen is not None:
        unseen = _Usual(each.unseen for each in earlier)
        known = _Usual(
            1 - each.missing - each.unseen for each in earlier if each.unseen is not None
        )
        if has_risen(now.unseen, unseen, _UNSEEN) or has_vanished(
            1 - now.missing - now.unseen, known
        ):
            return finding(
                "unseen",
                f"has values never seen before in {now.unseen:.0%} of rows, against "
                f"{unseen.middle:.0%} before, as when ids are spelt another way",
            )
    ranks = _Usual(each.rank for each in earlier)
    if (
        now.rank is not None
        and ranks
        and abs(ranks.excess(now.rank)) > ranks.margin(_RANK) + chance
    ):
        size = "larger" if now.rank > ranks.middle else "smaller"
        return finding(
            "distribution", f"has far {size} values than before, as when its unit changes"
        )
    commonest = _Usual(each.commonest for each in earlier)
    if now.commonest is not None and has_risen(now.commonest, commonest, _COMMONEST):
        return finding(
            "distribution",
            f"has much the same value in {now.commonest:.0%} of rows, against "
            f"{commonest.middle:.0%} before",
        )
    return None


def _check_volume(now: Profile, earlier: list[Profile]) -> Iterator[Finding]:
    """A log that covers more or less time than usual may be larger or smaller by as much."""

    def is_unusual(size: float, usual: _Usual) -> bool:
        return not usual or abs(usual.excess(np.log(size))) > np.log(_VOLUME_FACTOR)

    sizes = _Usual(np.log(each.rows) for each in earlier if each.rows)
    if len(sizes.values) < _ENOUGH_LOGS or not now.rows or not is_unusual(now.rows, sizes):
        return
    paces = _Usual(
        np.log(each.rows / each.seconds) for each in earlier if each.rows and each.seconds
    )
    if not now.seconds or is_unusual(now.rows / now.seconds, paces):
        yield Finding(
            check="volume",
            message=f"it has {now.rows:,} new rows, against "
            f"about {np.exp(sizes.middle):,.0f} before",
        )


def _is_brief(bundle: Bundle) -> bool:
    """A few hours do not show that any of a field's values last until the next day."""
    logs = bundle.manifest.lineage.sources
    first, last = (logs[0].first_time, logs[-1].last_time) if logs else (None, None)
    return bool(first and last and 0 < last - first < _BRIEF_SECONDS)


def check_log(now: Measured, earlier: list[Profile], scorer: Scorer) -> list[Finding]:
    """`scorer` is the version that measured the log."""
    findings = [
        *_check_click_rate(now, earlier, scorer.version),
        *_check_repeats(now, earlier),
        *_check_stretches(now, earlier),
        *_check_heaviest(now.profile, earlier),
        *_check_volume(now.profile, earlier),
    ]
    in_training = profile_training_rows(scorer)
    for name, profile in now.profile.fields.items():
        before = [each.fields[name] for each in earlier if name in each.fields]
        finding = _check_field(name, profile, before or [in_training[name]], now.sampled_rows)
        if finding and (before or finding.check != "unseen" or not _is_brief(scorer.bundle)):
            findings.append(finding)
    # A broken field or click rate weakens the signal as well, and is the cause to name. Shuffled
    # labels in turn leave page views without a click.
    findings = findings or list(_check_signal(now, earlier, scorer.bundle))
    return findings or list(_check_views(now, earlier))
