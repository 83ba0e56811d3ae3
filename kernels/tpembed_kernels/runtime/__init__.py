"""Launching kernels, and what they all share."""
