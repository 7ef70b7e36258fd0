"""Sparse and dense attention."""
