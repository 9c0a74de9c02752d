"""The families of reductions."""
