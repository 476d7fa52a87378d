"""Further outcomes, such as conversions: their rows, their towers and their verdicts."""
