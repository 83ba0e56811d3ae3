"""Helpers for a training loop: data parallelism, clipping, loss scaling and checks. Their names are in `tpembed`."""
