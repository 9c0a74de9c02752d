"""Inputs, references and comparisons that several folders use."""
