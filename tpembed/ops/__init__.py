"""One operation a file. The public names are in `tpembed.functional`."""
