"""Each plan, tile and schedule of the kernels, and their planners."""
