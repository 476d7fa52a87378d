"""Whether a row was clicked, for logs and events alike."""

import numpy as np

from model_store.common.compiled import Doubles
from model_store.features.cells.values import AS_BOOLEAN, AS_NUMBER, Cells

LABEL_FORMS = "a label is 0/1, -1/1, true/false or yes/no"


def read_labels(column: Cells) -> Doubles:
    """0 or 1, or NaN for a cell that is neither."""
    is_minus_one = column.read(AS_NUMBER).numbers[:, 0] == -1
    return np.where(is_minus_one, 0, column.read(AS_BOOLEAN).numbers[:, 0])
