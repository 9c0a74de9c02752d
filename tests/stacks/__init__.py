"""Whole models, trainers and several ranks, through the real libraries."""
