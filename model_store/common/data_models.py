"""The two bases of typed data: for what users write, and for what the store holds."""

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    """Users' input. An unknown key is a mistake, and is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Stored(BaseModel):
    """A file in the store. An unknown key comes from a later release, and survives a rewrite."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
