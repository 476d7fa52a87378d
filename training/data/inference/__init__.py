"""Deciding what each of a log's columns is."""
