"""The families of matrix products."""
