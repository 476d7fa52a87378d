"""What the service remembers: stored tables and live counters."""
