"""From bundles to HTTP."""
