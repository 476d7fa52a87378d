"""The bundle: one model version as an immutable folder. docs/bundle.md describes the format."""
