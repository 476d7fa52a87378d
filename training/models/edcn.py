"""EDCN (Chen et al., CIKM 2021): DCN with regulated inputs and a bridge after every layer."""

from training.models.base import Depth, Rate, Shape
from training.models.dcn import DCN
from training.models.layers.parallel import BridgeName, Temperature


class EDCN(DCN):
    def __init__(
        self,
        shape: Shape,
        /,
        *,
        layers: Depth = 3,
        bridge: BridgeName = "hadamard",
        temperature: Temperature = 1.0,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
    ) -> None:
        super().__init__(
            shape,
            layers=layers,
            bridge=bridge,
            regulation=True,
            temperature=temperature,
            dropout=dropout,
            batch_norm=batch_norm,
        )
