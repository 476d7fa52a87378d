"""On a small log one fit is noisy. Several, validated on different rows, teach one student."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from model_store.scorer import sigmoid
from training.data.rows import Rows, Shards, join_rows
from training.fitting import Fitter
from training.model import ClickModel
from training.models.layers import Dropout

MAX_TEACHERS = 4
_FOLDS = 10
_MIXED_PER_ROW = 3
_FEWEST_MIXED = 10_000
_SWAP_RATE = 0.15
_STUDENT_EPOCHS = 4

Start = Callable[[Fitter], ClickModel]


def _mixed_count(rows: int) -> int:
    return max(_MIXED_PER_ROW * rows, _FEWEST_MIXED)


def student_passes(rows: int) -> int:
    return _STUDENT_EPOCHS * (rows + _mixed_count(rows))


def fit_teachers(start: Start, fitter: Fitter, count: int) -> list[ClickModel]:
    rows, teachers = join_rows(fitter.train), []
    # Dealt in order of label, so that each fold gets its share of rare clicks.
    shuffled = np.random.default_rng(fitter.seed).permutation(rows.size)
    folds = np.empty(rows.size, int)
    folds[shuffled[np.argsort(rows.labels[shuffled], kind="stable")]] = (
        np.arange(rows.size) % _FOLDS
    )
    for fold in range(count):
        held = folds == fold
        if rows.row_weights[held].any():
            each = replace(fitter, train=Shards.of(rows.take(~held)), valid=rows.take(held))
            teachers.append(start(each))
            each.fit(teachers[-1], f"teacher {fold + 2} of {count + 1}")
    return teachers


def _mixed(rows: Rows, fitter: Fitter) -> Rows:
    """Rows with some fields from another row, on which the teachers show more of what they know."""
    random, schema = np.random.default_rng(fitter.seed), fitter.layout.schema
    own, other = (
        rows.take(random.integers(rows.size, size=_mixed_count(rows.size))) for _ in range(2)
    )
    swapped = random.random((own.size, len(schema.fields))) < _SWAP_RATE
    swapped = np.repeat(swapped, np.diff(schema.first_slots), axis=1)
    return own._replace(
        ids=np.where(swapped, other.ids, own.ids),
        weights=np.where(swapped, other.weights, own.weights),
    )


def distil(teachers: list[ClickModel], start: Start, fitter: Fitter) -> ClickModel:
    rows = join_rows(fitter.train)
    rows = join_rows([rows, _mixed(rows, fitter)])
    targets = sigmoid(np.mean([teacher.logits(rows) for teacher in teachers], axis=0))
    rows = rows._replace(labels=targets.astype(np.float32))
    # The targets have no noise, so the student needs next to no regularisation.
    light = fitter.varied(
        network_penalty=1e-5, embedding_penalty=1e-5, forgetting=0.01, averaging=1.0
    )
    light = replace(light, train=Shards.of(rows))
    student = start(light)
    for module in student.modules():
        if isinstance(module, Dropout):
            module.threshold = 0
    light.fit(student, "distilling", _STUDENT_EPOCHS)
    return student
