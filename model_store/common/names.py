"""The names of columns, keys and fields."""

import re


def fold_name(name: str) -> str:
    """Names that differ only by letter case or outer spaces are one name."""
    return name.strip().casefold()


def name_words(name: str) -> list[str]:
    """The words of `userId` or `user_id`, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def plain_name(name: str) -> str:
    """Only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, name.lower()))
