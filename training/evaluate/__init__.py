"""Judging a fitted model: calibration, figures, comparisons and the gate."""
