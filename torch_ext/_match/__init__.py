"""Finds blocks in Dynamo's graph, and rewrites them into our operators."""
