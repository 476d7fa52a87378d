"""From a recipe to an architecture, and from that to its modules' keywords."""

import inspect
from typing import Any, get_type_hints

from pydantic import ValidationError, create_model
from torch import nn

from model_store.bundle.details import Architecture
from model_store.common.data_models import Strict
from model_store.common.errors import UserError, describe_invalid
from model_store.recipe import Recipe
from training.models.backbones import BACKBONES
from training.models.layers.frnet import FRNet


def _checked(kind: type[nn.Module], settings: dict[str, Any], table: str) -> dict[str, Any]:
    """The settings, checked against the keywords of a module's constructor."""
    hints = get_type_hints(kind.__init__, include_extras=True)
    keywords: dict[str, Any] = {
        name: (hints[name], keyword.default)
        for name, keyword in inspect.signature(kind.__init__).parameters.items()
        if keyword.kind == keyword.KEYWORD_ONLY
    }
    try:
        return dict(create_model(table, __base__=Strict, **keywords).model_validate(settings))
    except ValidationError as error:
        takes = ", ".join(keywords) or "none"
        raise UserError(
            f"Bad [{table}] settings: {describe_invalid(error)}. It takes: {takes}."
        ) from None


def check_architecture(architecture: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for the backbone and for FRNet."""
    backbone = BACKBONES[architecture.model]
    if architecture.refine == "none" and architecture.frnet:
        raise UserError("There are [frnet] settings, but refine is none.")
    if architecture.refine != "none" and not backbone.refinable:
        raise UserError(f"{architecture.model} has no field embeddings for FRNet to refine.")
    for_backbone = _checked(backbone, architecture.network, "network")
    return for_backbone, _checked(FRNet, architecture.frnet, "frnet")


def architecture_for(recipe: Recipe, fields: int) -> Architecture:
    assert recipe.model != "auto"
    backbone = BACKBONES[recipe.model or "edcn"]
    first_order = backbone.first_order or not recipe.model
    architecture = Architecture(
        model=recipe.model or "edcn",
        refine=recipe.refine or ("none" if recipe.model else "frnet"),
        # EDCN's cost grows with the square of fields * width.
        width=recipe.width or backbone.default_width or min(max(200 // fields * 2, 4), 16),
        first_order=first_order if recipe.first_order is None else recipe.first_order,
        network=recipe.network,
        frnet=recipe.frnet,
    )
    check_architecture(architecture)
    return architecture
