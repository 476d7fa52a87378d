"""Counts of what was shown and clicked, as of any recent moment."""
