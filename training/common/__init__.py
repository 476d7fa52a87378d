"""What every stage of training uses: outcomes, metrics, progress and machine settings."""
