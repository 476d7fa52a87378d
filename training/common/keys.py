"""Looking for 64-bit hashes among others."""

import numpy as np

from model_store.common.compiled import Keys


def are_among(keys: Keys, others: Keys) -> np.ndarray:
    """As `np.isin`, which takes several times as long for millions of hashes."""
    if not len(others):
        return np.zeros(len(keys), bool)
    ordered = np.sort(others)
    return np.asarray(ordered[np.searchsorted(ordered, keys) % len(ordered)] == keys)
