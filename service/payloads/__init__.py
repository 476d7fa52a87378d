"""The formats of a scoring request's body."""
