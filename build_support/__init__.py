"""Builds the package; not installed with it."""
