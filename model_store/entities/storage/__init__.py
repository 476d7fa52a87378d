"""What tables and counters are made of: sorted files that never change, and journals."""
