"""Which fits to run: searches, pre-training, warm starts and teachers."""
