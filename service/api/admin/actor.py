"""Who made an admin call, for the audit log."""

from typing import Annotated

from fastapi import Depends, Request


def actor(request: Request) -> str:
    return f"admin API from {request.client.host if request.client else 'a local socket'}"


Actor = Annotated[str, Depends(actor)]
