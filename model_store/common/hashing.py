"""Mixing 64-bit hashes."""

import numpy as np

from model_store.common.compiled import Keys


def scramble(keys: Keys) -> Keys:
    """The store keeps ids that were made with it, so it never changes."""
    keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return keys ^ keys >> np.uint64(32)
