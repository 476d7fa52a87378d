"""HTTP connections, below ASGI."""
