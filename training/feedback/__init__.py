"""The monitor: joins feedback, measures live accuracy and keeps the schedule."""
