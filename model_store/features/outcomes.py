"""What a model predicts beside the click."""

from model_store.common.data_models import Stored

MAX_OUTCOMES = 8


class Outcome(Stored):
    name: str
    # Whether it occurs only after a click. Its probability is then the click's times a share.
    after_click: bool = False
    # How many seconds after the impression it may come, if that is longer than a click may take
    window: float | None = None

    @property
    def column(self) -> str:
        """The name of its probabilities in a file, a table or a tensor."""
        return f"probability_{self.name}"
