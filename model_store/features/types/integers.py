"""Whether a column of integers holds quantities or ids."""

import numpy as np

from model_store.common.compiled import Doubles
from model_store.common.names import name_words

_ID_WORDS = frozenset(
    "id ids uid uuid guid key code zip zipcode postcode sku hash type kind category cate cat "
    "user userid item itemid adid ad campaign advertiser creative brand app site domain device "
    "region city country browser os system systems channel segment group ip phone".split()
)
_CODE_WORDS = {"categorical", "sparse", "token", "enum", "nominal"}
_QUANTITY_WORDS = frozenset(
    "count counts cnt num n total sum price cost amount age duration seconds secs minutes days "
    "ms length size score rating views clicks visits impressions quantity qty bid revenue "
    "income distance width height bytes cents numeric numerical dense".split()
)
_FEW = 12
_SIGNIFICANT = 4.0  # Standard deviations


def _bends(values: Doubles) -> Doubles:
    return values[1:-1] - (values[:-2] + values[2:]) / 2


def _rate_jumps(clicks: Doubles, counts: np.ndarray) -> bool:
    """Whether the click rates of many neighbouring values differ beyond chance."""
    rate = clicks.sum() / counts.sum()
    usable = counts * rate * (1 - rate) >= 1
    if usable.sum() < 5:
        return False
    variances = rate * (1 - rate) / counts[usable]
    chance = variances[1:-1] + (variances[:-2] + variances[2:]) / 4
    # Capped, so that one special value such as zero does not decide.
    squares = np.minimum(_bends(clicks[usable] / counts[usable]) ** 2 / chance, 9)
    return bool(squares.mean() > max(1.5, 1 + _SIGNIFICANT * (4 / len(squares)) ** 0.5))


def _rate_trends(clicks: Doubles, counts: np.ndarray) -> bool:
    """Whether the click rate differs between eighths of the range by more than within them."""
    bins = np.unique((np.cumsum(counts) - counts) * 8 // counts.sum(), return_inverse=True)[1]
    rate = clicks.sum() / counts.sum()
    sizes = np.bincount(bins, counts)
    between = ((np.bincount(bins, clicks) - rate * sizes) ** 2 / sizes).sum()
    return bool(between > rate * (1 - rate) * (len(sizes) + _SIGNIFICANT * (2 * len(sizes)) ** 0.5))


def _frequency_jumps(counts: np.ndarray) -> bool:
    """Whether many values are far more or less common than their neighbours."""
    roots = 2 * np.sqrt(counts)  # Unit variance by chance
    tops = np.maximum(roots[1:-1], np.maximum(roots[:-2], roots[2:]))
    rough = (np.abs(_bends(roots)) > np.maximum(3.0, 0.15 * tops))[tops > 8]
    return bool(rough.sum() >= 4 and rough.mean() > 0.35)


def _are_amounts(values: Doubles, labels: Doubles) -> bool:
    """Mostly zero, and otherwise few sizes over a wide range, which the click rate follows.

    People round such amounts, so their neighbours differ in frequency as those of ids do.
    """
    is_set = values != 0
    distinct, which, counts = np.unique(values[is_set], return_inverse=True, return_counts=True)
    if is_set.mean() > 0.5 or len(distinct) <= _FEW or np.ptp(distinct) <= 4 * len(distinct):
        return False
    spread = np.histogram(distinct, 8)[0]
    is_uneven = spread.max() > 3 * spread[-1] + 10
    return is_uneven and _rate_trends(np.bincount(which, labels[is_set]).astype(float), counts)


def judge_by_name(name: str, values: Doubles) -> tuple[bool, str] | None:
    """Whether it is a quantity, and why, where that is clear without the labels."""
    distinct = np.unique(values)
    words = name_words(name)
    named_quantity = bool(_QUANTITY_WORDS.intersection(words))
    last = words[-1] if words else ""
    ends_in_id = last.endswith("id") and not last.endswith(("bid", "paid", "valid", "grid"))
    is_coded = last in _ID_WORDS or bool(_CODE_WORDS.intersection(words))
    if ends_in_id or (is_coded and not named_quantity):
        return False, "named like an id"
    if np.median(np.abs(distinct)) >= 2**31 and not named_quantity:
        return False, "long integers"
    if len(distinct) <= 2:
        return False, "two values"
    return (True, "named like a quantity") if named_quantity else None


def judge_by_values(values: Doubles, labels: Doubles) -> tuple[bool, str]:
    """As `judge_by_name`, but only a guess."""
    distinct, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= _FEW:
        falling = counts[np.argmax(counts) :]
        steady = bool((np.diff(np.sqrt(falling)) < 1.5).all())
        is_count = (
            distinct[0] <= 0 and steady and len(falling) > 2 and falling[-1] * 20 < falling[0]
        )
        return (True, "a count") if is_count else (False, "few integer codes")
    if _are_amounts(values, labels):
        return True, "amounts that are mostly zero"
    clicks = np.bincount(which, labels).astype(float)
    trend = _rate_trends(clicks, counts)
    if _rate_jumps(clicks, counts):
        return False, "neighbouring values behave differently"
    if _frequency_jumps(counts) and not (trend and distinct[-1] - distinct[0] > 4 * len(distinct)):
        return False, "neighbouring values differ in frequency"
    spread = np.histogram(values, 8)[0]
    if trend or spread.max() > 3 * spread[-1] + 10:
        return True, "integers on a smooth scale"
    return False, "evenly spread integers"
