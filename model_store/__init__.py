"""What a model is, and where versions and jobs are kept. No torch, no HTTP."""

import os

# ONNX Runtime's official builds report to Microsoft unless this is set before they load. Every
# ctrserve process imports this package first, and its children inherit the variable.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
