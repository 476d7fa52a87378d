"""Scoring requests in each format, for the service and for joining them with feedback."""
