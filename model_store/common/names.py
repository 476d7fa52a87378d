"""The names of columns, keys and fields."""

import re

# The label, time and request of joined feedback, named to clash with no feature.
JOINED_LABEL, JOINED_TIME, JOINED_REQUEST = "_clicked", "_time", "_request_id"
JOINED_NAMES = (JOINED_LABEL, JOINED_TIME, JOINED_REQUEST)
# Plain names of labels. The second kind also name features.
CLICK_NAMES = {"label", "click", "clicked", "isclick", "isclicked", "clk"}
PERHAPS_LABELS = {"clicks", "target", "y"}
# Plain names of the counts in a report.
CLICK_COUNTS = {"clicks", "klicks", "clics", "linkclicks", "clicksall", "metricsclicks"}
IMPRESSION_COUNTS = {"impressions", "imps", "impr", "impressionen", "shows", "metricsimpressions"}
_ITEM_WORDS = set("item product sku ad creative campaign article video movie listing".split())
# RecBole's files give each column's type after its name.
_TYPED_NAME = re.compile(r"(.+):(token|float)(_seq)?", re.IGNORECASE)


def fold_name(name: str) -> str:
    """Names that differ only by letter case or outer spaces are one name."""
    return name.strip().casefold()


def declared_type(name: str) -> str | None:
    """`token` for `item_id:token`."""
    found = _TYPED_NAME.fullmatch(name)
    return name[found.end(1) + 1 :].lower() if found else None


def _untyped(name: str) -> str:
    found = _TYPED_NAME.fullmatch(name)
    return found[1] if found else name


def loose_name(name: str) -> str:
    """The same for `Is Member`, `isMember` and `is_member`."""
    parted = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[^\W_]+", parted.casefold())) or fold_name(name)


def name_words(name: str) -> list[str]:
    """The words of `userId` or `user_id`, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", _untyped(name))]


def plain_name(name: str) -> str:
    """Only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, _untyped(name).lower()))


def is_named_like_an_item(name: str) -> bool:
    return bool(_ITEM_WORDS.intersection(name_words(name)))


def are_other_outcomes(first: str | None, second: str | None) -> bool:
    """Whether two labels name different things. The usual names for a click all name one."""
    if first is None or second is None:
        return False
    names = {plain_name(first) or fold_name(first), plain_name(second) or fold_name(second)}
    return len(names) > 1 and not names <= CLICK_NAMES | CLICK_COUNTS
