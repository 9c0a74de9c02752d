"""The build, the package, the docs, the examples and the benchmarks."""
