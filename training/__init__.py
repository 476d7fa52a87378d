"""From click logs to bundles."""
