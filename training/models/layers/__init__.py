"""Layers that several models share, and their rewriting for inference."""
