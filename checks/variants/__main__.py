"""The workload of compute-sanitizer."""

from checks.variants import launch_all

launch_all()
