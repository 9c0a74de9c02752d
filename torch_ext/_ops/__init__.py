"""The public functions, over the compiled operators."""
