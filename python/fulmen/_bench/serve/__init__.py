"""Shapes that serving engines send, drawn from a seed and timed beside the engines' kernels."""
