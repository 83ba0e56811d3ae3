"""Meshes, shards, collectives and gradient utilities. The public names are in `tpembed`."""
