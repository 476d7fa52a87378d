"""Errors whose message is written for the user: one line on the terminal, or an HTTP reply."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

from pydantic import ValidationError


class UserError(Exception):
    """Input that cannot be used as it is."""

    status = 422
    code = "invalid_input"


class Malformed(UserError):
    status = 400
    code = "malformed"


class Unauthorized(UserError):
    status = 401
    code = "unauthorized"


class NotFound(UserError):
    status = 404
    code = "not_found"


class Conflict(UserError):
    status = 409
    code = "conflict"


class BadBundle(Conflict):
    code = "bad_bundle"


class TooLarge(UserError):
    status = 413
    code = "too_large"


class NotReady(UserError):
    status = 503
    code = "not_ready"


class Overloaded(UserError):
    status = 503
    code = "overloaded"


def quoted(text: str, limit: int = 60) -> str:
    """Users' text, made short and printable for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    matches = get_close_matches(name, list(candidates), n=1, cutoff=0)
    return matches[0] if matches else None


def describe_findings(findings: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's findings on one line, without the offending values."""
    lines = []
    for finding in islice(findings, 10):
        # Pydantic also names the members of a union that it tried.
        where = ".".join(str(step)[:60] for step in finding["loc"] if "[" not in str(step))
        cause = "unknown setting" if finding["type"] == "extra_forbidden" else finding["msg"]
        lines.append(f"{where}: {cause}" if where else cause)
    return "; ".join(lines)


def describe_invalid(error: ValidationError) -> str:
    return describe_findings(error.errors())
