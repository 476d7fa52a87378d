"""The HTTP routes, and the gateway that every request passes first."""
