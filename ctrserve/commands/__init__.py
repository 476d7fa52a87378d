"""The commands. Each imports PyTorch, Arrow or ONNX Runtime only when it runs."""
