"""Measurements; docs/performance.md has the commands."""

import model_store  # noqa: F401  Turns ONNX Runtime's telemetry off, for the peers too.
