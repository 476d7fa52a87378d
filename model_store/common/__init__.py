"""Plumbing that every package uses: errors, atomic files, processes, logging and numba types."""
