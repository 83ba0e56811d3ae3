"""Kernels that normalize rows."""
