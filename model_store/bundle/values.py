"""Finding a value in a version's vocabulary."""

import numpy as np

from model_store.bundle import file_names
from model_store.bundle.reader import Bundle
from model_store.features.index import find_rows


def embedding_rows(bundle: Bundle, name: str, key: int) -> list[int]:
    """The rows that the fields of this name have for a category."""
    schema = bundle.schema
    vocabularies = {
        place.vocabulary
        for field, place in zip(schema.fields, schema.places, strict=True)
        if field.has_vocabulary and field.is_named(name)
    }
    if not vocabularies:
        return []
    index = np.asarray(np.load(bundle.path / file_names.INDEX, mmap_mode="r"))
    rows = (
        int(find_rows(index, np.array([[key]], np.uint64), each)[0, 0]) for each in vocabularies
    )
    return [row for row in rows if row]
