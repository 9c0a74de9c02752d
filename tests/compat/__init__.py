"""Other libraries' functions on our kernels."""
