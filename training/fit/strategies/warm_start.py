"""Training on from an earlier version's weights."""

from collections.abc import Callable

import numpy as np
import torch

from model_store.bundle import file_names
from model_store.bundle.reader import Bundle
from model_store.features.index import find_rows
from model_store.recipe import Recipe, recipe_of
from training.data.prepare import Prepared
from training.models.click_model import ClickModel, load_model

NETWORK_SETTINGS = ("model", "refine", "width", "first_order", "network", "frnet")


def carry_over(parent: Bundle, data: Prepared) -> ClickModel:
    """The parent's model on the new vocabulary. A new value starts as the unseen row, which is
    how it was scored until now."""
    model = load_model(parent)
    schema = data.schema
    index = np.load(parent.path / file_names.INDEX, mmap_mode="r")
    owners, keys = data.vocabulary["field"].to_numpy(), data.vocabulary["key"].to_numpy()
    sources = np.array(schema.first_rows)[owners] + 1
    for field in np.unique(owners):
        places = np.flatnonzero(owners == field)
        found = find_rows(np.asarray(index), keys[places][None], field)[0]
        sources[places] = np.where(found, found, sources[places])
    model.table = model.table[
        torch.as_tensor(np.concatenate([np.arange(schema.first_rows[-1]), sources]))
    ]
    return model


def warm_model(
    parent: Bundle, data: Prepared, recipe: Recipe, say: Callable[[str], None]
) -> ClickModel | None:
    """None if the parent's weights do not fit the new fields or network."""
    before = recipe_of(parent)
    shapes = [
        [(f.name, f.type, f.slots, f.own_rows, f.shares) for f in s.fields]
        for s in (parent.schema, data.schema)
    ]
    if shapes[0] != shapes[1] or any(
        getattr(before, name) != getattr(recipe, name) for name in NETWORK_SETTINGS
    ):
        say(f"The fields or the network differ from {parent.version}'s, so this is a cold start.")
        return None
    parent.verify()
    say(f"Going on from the weights of {parent.version}.")
    return carry_over(parent, data)
