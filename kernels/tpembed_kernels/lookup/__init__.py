"""The kernels of the embedding lookups."""
