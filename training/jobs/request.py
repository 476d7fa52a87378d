"""From a retrain request to its settings and its files."""

import time
from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError, quoted
from model_store.common.input_files import files_within
from model_store.common.names import fold_name
from model_store.features.outcomes import Outcome
from model_store.feedback.joined import read_joined
from model_store.feedback.training_lines import training_lines
from model_store.recipe import Recipe, recipe_of
from model_store.registry.jobs import RetrainRequest, dataset_path
from model_store.registry.store import Store
from training.data.intake import Inputs
from training.jobs.start import NETWORK_SETTINGS


def recipe_for(request: RetrainRequest, base: Bundle | None) -> Recipe:
    recipe = recipe_of(base).inheritable() if base else Recipe()
    settings = request.settings
    if base and settings.get("model", recipe.model) != recipe.model:
        # One model's settings mean nothing to another.
        recipe = recipe.model_copy(
            update={name: getattr(Recipe(), name) for name in NETWORK_SETTINGS}
        )
    if request.feedback:
        if request.weight or request.negative_rate != 1:
            raise UserError("Joined feedback is neither weighted nor down-sampled.")
    elif base:
        before = recipe_of(base)
        for name, unset in (("negative_rate", "1"), ("weight", "null")):
            if getattr(before, name) != getattr(recipe, name) and name not in settings:
                raise UserError(
                    f"{base.version} was trained with {name} = {getattr(before, name)!r}, which "
                    f"describes its data. Give this log's {name}, or {unset} for none."
                )
    return recipe.updated(settings)


def _write_feedback(
    request: RetrainRequest, recipe: Recipe, base: Bundle | None, store: Store, path: Path
) -> None:
    keys: set[str] = set()
    if base:
        named = [*(field.name for field in base.schema.fields), *recipe.columns, recipe.group or ""]
        keys = set(map(fold_name, named))
    required = set(map(fold_name, recipe.training_only))
    keys |= required | set(map(fold_name, recipe.tables))
    since = time.time() - request.last_seconds if request.last_seconds else 0
    fields = store.bundle().schema.fields if store.state().serving.active else []
    outcomes = [Outcome(name=name, window=recipe.window_of(name)) for name in recipe.also]
    lines = training_lines(
        store.paths,
        since,
        keys,
        other_keys=not base,
        required=required,
        fields=fields,
        outcomes=outcomes,
    )
    with path.open("wb") as file:
        file.writelines(lines)
    if not path.stat().st_size and required and any(read_joined(store.paths, since, ["time"])):
        names = " and ".join(map(quoted, sorted(required)))
        raise UserError(
            f"The model is trained with {names}, which no joined row has. Send it in the `fields` "
            "of feedback."
        )
    if not path.stat().st_size:
        raise UserError(
            "There is no joined feedback yet: no attribution window has closed on a shown record."
        )


def inputs_for(
    request: RetrainRequest,
    recipe: Recipe,
    base: Bundle | None,
    store: Store,
    data_dir: Path | None,
    workspace: Path,
) -> Inputs:
    """`base` is the version whose fields are kept, if any."""
    if request.dataset is not None:
        name = request.log_name or f"upload {request.dataset}"
        return Inputs([dataset_path(store, request.dataset)], recipe, names=[name])
    if request.files:
        paths = files_within(data_dir, request.files)
        assert data_dir
        return Inputs(
            paths, recipe, names=[str(path.relative_to(data_dir.resolve())) for path in paths]
        )
    _write_feedback(request, recipe, base, store, workspace / "feedback.jsonl")
    return Inputs([workspace / "feedback.jsonl"], recipe, names=["joined feedback"])
