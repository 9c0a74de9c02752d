"""The operators through their public functions."""
