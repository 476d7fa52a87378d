"""Looking for 64-bit hashes among others."""

import numpy as np

from model_store.common.compiled import Keys


def are_among(keys: Keys, others: Keys) -> np.ndarray:
    """As `np.isin`, which takes several times as long for millions of hashes."""
    found = np.zeros(len(keys), bool)
    if len(others):
        order = np.argsort(keys)  # Searching in order keeps to the cache.
        wanted, ordered = keys[order], np.sort(others)
        found[order] = ordered[np.searchsorted(ordered, wanted) % len(ordered)] == wanted
    return found
