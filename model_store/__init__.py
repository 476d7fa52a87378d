"""What a model is, and where versions and jobs are kept. No torch, no HTTP."""
