"""Running a bundle: the embedding lookup and ONNX Runtime, on the CPU or with CUDA."""
