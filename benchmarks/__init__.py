"""Races torch_ext against its peers: python -m benchmarks [family ...]."""
