"""Checks that are too slow for the tests, or need more than they do."""
