"""The synthetic model that the demo serves, and that a new deployment starts with."""

from model_store.recipe import Recipe
from model_store.registry.store import Store
from training.data.intake import Inputs
from training.pipeline import train_and_publish
from training.synthetic import shop

_ROWS = 30_000
_QUICK = Recipe().updated({"fit": {"adapt": False, "epochs": 8}})


def train_starter(store: Store) -> None:
    """Does nothing if the store has a version."""
    with store.lock("starter"), store.workspace() as folder:
        if not store.versions():
            log = shop().write_csv(folder / "synthetic.csv", _ROWS)
            train_and_publish(Inputs([log], _QUICK), store, "cpu", synthetic=True)
