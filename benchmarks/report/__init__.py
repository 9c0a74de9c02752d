"""Writes figures into the docs."""
