"""Times forced plans of the GEMM kernels, and fits the planners' constants to them."""
