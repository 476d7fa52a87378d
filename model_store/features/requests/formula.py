"""`rank_by`: a sum of products of numbers and names. It is parsed, and never run."""

import math
import re
from typing import NamedTuple

from model_store.common.errors import TooLarge, UserError, quoted

MAX_FORMULA_LENGTH = 1000
_MOST_FACTORS = 32
_FACTOR = re.compile(
    r"\s*(?P<sign>[-+]?)\s*"
    r"(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[^\W\d][\w.]*)|`(?P<odd_name>[^`]+)`)"
    r"\s*(?P<then>[-+*]|\Z)"
)


class Term(NamedTuple):
    coefficient: float
    names: tuple[str, ...]


def parse_formula(text: str) -> list[Term]:
    if len(text) > MAX_FORMULA_LENGTH:
        raise TooLarge(f"`rank_by` is longer than the limit of {MAX_FORMULA_LENGTH} characters.")
    terms = []
    term = Term(1.0, ())
    position = 0
    for _ in range(_MOST_FACTORS):
        if not (found := _FACTOR.match(text, position)):
            rest = (
                f"from {quoted(text[position:].strip(), 30)}"
                if text[position:].strip()
                else "at its end"
            )
            raise UserError(
                f"`rank_by` cannot be read {rest}. It is a sum of products, such as "
                "`bid * click + 0.1 * sale`. A name with spaces or signs goes in backticks."
            )
        number = float(found["number"] or 1) * (-1 if found["sign"] == "-" else 1)
        names = filter(None, [found["name"] or found["odd_name"]])
        term = Term(term.coefficient * number, (*term.names, *names))
        if not math.isfinite(term.coefficient):
            raise UserError("`rank_by` has a number that is too large.")
        if found["then"] != "*":
            terms.append(term)
            term = Term(-1.0 if found["then"] == "-" else 1.0, ())
        if not found["then"]:
            return terms
        position = found.end()
    raise TooLarge(f"`rank_by` has more than the limit of {_MOST_FACTORS} factors.")
