"""The synthetic model that the demo serves, and that a new deployment starts with."""

from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.registry.tables import read_memory
from training.data.intake import Inputs
from training.data.memory.table_files import TableFile
from training.pipeline import train_and_publish
from training.synthetic.living_shop import shop_until_now

_ROWS = 30_000
_QUICK = Recipe().updated({"live": True, "fit": {"adapt": False, "epochs": 8}})


def train_starter(store: Store) -> None:
    """Does nothing if the store has a version."""
    with store.lock("starter"), store.workspace() as folder:
        if not store.versions():
            log, *tables = shop_until_now().write(folder, _ROWS)
            inputs = Inputs([log], _QUICK, synthetic=True)
            memory = read_memory(store)
            if memory.tables or memory.counters.current:  # Those are the user's, and stay.
                inputs.recipe = _QUICK.updated({"live": False})
            else:
                inputs.tables = [TableFile(str(path)) for path in tables]
            train_and_publish(inputs, store, "cpu")
