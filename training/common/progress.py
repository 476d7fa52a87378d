"""Telling the user how training is going."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class Progress:
    """Messages and a bar on standard error. Where that is no terminal, the bar becomes lines."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.title = ""
        self.step = self.steps = 0
        self._bar: tqdm | None = None

    def say(self, message: str) -> None:
        if not self.quiet:
            tqdm.write(message, file=sys.stderr)

    def show(self, status: str) -> None:
        """The latest validation figures."""
        if self._bar is not None and not self._bar.disable:
            self._bar.set_postfix_str(status)
        else:
            self.say(f"  {self.title}: {status}")

    def advance(self) -> None:
        self.step += 1
        if self._bar is not None:
            self._bar.update()

    @contextmanager
    def stage(self, title: str, steps: int, first: int = 0) -> Iterator[None]:
        """`steps` is an upper bound, since early stopping may end the stage."""
        self.title = title
        self.step, self.steps = first, steps
        hidden = self.quiet or None
        with tqdm(
            desc=title, total=steps, initial=first, unit="step", leave=False, disable=hidden
        ) as self._bar:
            yield
