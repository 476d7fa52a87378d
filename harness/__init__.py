"""Real processes on loopback, for tests, benchmarks and examples. It is not installed."""
