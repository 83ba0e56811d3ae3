"""Turning a whole model into a tensor-parallel one. The public names are in `tpembed`."""
