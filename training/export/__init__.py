"""From a fitted model to ONNX graphs and a bundle."""
