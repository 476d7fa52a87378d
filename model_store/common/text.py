"""Tables and times as plain text."""

from collections.abc import Sequence

import numpy as np


def format_table(rows: Sequence[Sequence[str]]) -> str:
    # A column's name is users' text, and must not reach the terminal as control codes.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_time(epoch_seconds: float) -> str:
    return f"{np.datetime64(int(epoch_seconds), 's')}".replace("T", " ")[:-3] + " UTC"
