"""Grouped matmuls for the experts of a mixture-of-experts layer."""
