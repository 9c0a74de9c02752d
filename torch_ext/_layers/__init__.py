"""Modules that run on those functions."""
