"""What a backbone is."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import nn

Count = Annotated[int, Field(ge=1, le=4096)]
Depth = Annotated[int, Field(ge=1, le=16)]
Widths = Annotated[tuple[Count, ...], Field(min_length=1, max_length=16)]
Rate = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_HIDDEN = (256, 256, 256)


@dataclass(frozen=True)
class Shape:
    names: tuple[str, ...]
    width: int

    @property
    def fields(self) -> int:
        return len(self.names)

    @property
    def flat(self) -> int:
        return self.fields * self.width


class Backbone(nn.Module):
    """Maps embeddings (B, F, d) to logits (B,).

    The constructor takes a `Shape`, then the settings of `[network]` as typed keywords.
    """

    # The published form adds a weight for each value to the logit.
    first_order: ClassVar[bool] = False
    # The model has field embeddings that FRNet can refine.
    refinable: ClassVar[bool] = True
    # Batch norm makes the embeddings' scale irrelevant, which calls for far larger penalties.
    normalised: ClassVar[bool] = True
    default_width: ClassVar[int | None] = None
    # Further columns of the embedding table, which arrive unrefined after the first d.
    extra_width = 0
